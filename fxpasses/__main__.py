"""The command line."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fxpasses.audit import command
from fxpasses.errors import FxPassesError, OptionError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="python -m fxpasses")
    about = "report every cast, promotion and fused region of a model"
    command.add_arguments(parser.add_subparsers(dest="command", required=True).add_parser("audit", help=about))
    try:
        command.run(parser.parse_args(argv))
        sys.stdout.flush()
    except FxPassesError as error:
        print(f"fxpasses: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would report it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


if __name__ == "__main__":
    sys.exit(main())
