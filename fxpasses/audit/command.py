"""`python -m fxpasses audit`."""

from __future__ import annotations

import argparse
import importlib
import logging
import operator
import sys
import zipfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from fxpasses.audit import audit
from fxpasses.audit.example import Example
from fxpasses.audit.report import check_picture_path, save
from fxpasses.audit.tables import MEASURED, TABLES, check_table
from fxpasses.errors import GraphError, OptionError, first_line
from fxpasses.options import CAST_POLICIES, MATH_MODES, Options

AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
RETURNS = "return (model, inputs) or (model, inputs, kwargs)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=f"a .pt2 file from torch.export.save, or MODULE:FUNCTION, which must {RETURNS}")
    add("--casts", default=Options.casts, metavar="POLICY", help=f"one of {', '.join(CAST_POLICIES)}")
    add("--math", action="append", metavar="[SUBMODULE=]MODE", help=f"one of {', '.join(MATH_MODES)}; may be repeated")
    add("--autocast", choices=AUTOCAST, help="audit under torch.autocast")
    add("--no-grad", action="store_true", help="leave backward out")
    add("--run", action="store_true", help="run the example, for errors, overflows and times on a GPU")
    add("--table", action="append", default=[], metavar="NAME", help=f"print {', '.join(TABLES)} or all")
    add("--format", default="simple", help="the tables' format: any of tabulate's, such as github or html")
    add("--no-group", action="store_true", help="give every submodule its own rows")
    add("--json", metavar="FILE", help="save every table; - prints it, and nothing else")
    add("--picture", metavar="FILE.svg", help="save a picture of the graphs")
    add("--save-region", nargs=2, action="append", default=[], metavar=("NUMBER", "FILE.py"), help="save its script")
    add("--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> None:
    tables = [name for name in TABLES if args.run or name not in MEASURED] if "all" in args.table else args.table
    _check(args, tables)
    options = {"casts": args.casts, "math": _math(args.math or [Options.math])}
    Options.parse(options)
    with redirect_stdout(sys.stderr):  # what the model prints must not end up in the JSON
        model, inputs, kwargs = _load(args.model)
        autocast = args.autocast and torch.autocast(Example(model, inputs, kwargs).device.type, AUTOCAST[args.autocast])
        with autocast or nullcontext(), torch.set_grad_enabled(not args.no_grad):
            report = audit(model, *inputs, kwargs=kwargs, run=args.run, progress=not args.quiet, **options)

    report.model = args.model
    files = {path: report.script(int(number)) for number, path in args.save_region}
    files |= {args.picture: report.picture()} if args.picture else {}
    files |= {args.json: report.to_json()} if args.json not in (None, "-") else {}
    for path, text in files.items():
        save(path, text)
    texts = [report.table(name, args.format, group=not args.no_group) for name in tables]
    if len(texts) > 1:
        texts = [f"{name}\n\n{text}" for name, text in zip(tables, texts, strict=True)]
    print(report.to_json() if args.json == "-" else "\n\n".join(texts) or report)


def _check(args: argparse.Namespace, tables: list[str]) -> None:
    """Before the slow part."""
    for name in tables or ["casts"]:
        check_table(name, args.format, ran=args.run)
    if args.picture:
        check_picture_path(args.picture)
    for number, _ in args.save_region:
        if not number.isdecimal():
            raise OptionError(f"there is no region {number!r}; use a number from the regions table")
    for path in filter(None, [args.json, args.picture, *(path for _, path in args.save_region)]):
        if Path(path).is_dir() or not Path(path).parent.is_dir():
            raise OptionError(f"cannot write {path!r}; name a file in a folder that exists")
        if Path(path).resolve() == Path(args.model).resolve():
            raise OptionError(f"{path!r} is the model; choose another path")


def _math(items: list[str]) -> str | dict[str, str]:
    modes = {name: mode for name, _, mode in (item.rpartition("=") for item in items)}
    return modes[""] if modes.keys() == {""} else modes


def _load(spec: str) -> tuple[Any, Any, Any]:
    if ":" not in spec or spec.endswith(".pt2") or Path(spec).exists():
        return _load_file(spec), (), None
    module, _, function = spec.partition(":")
    try:
        factory = operator.attrgetter(function)(importlib.import_module(module))
    except Exception as error:
        fix = "name a function in a module that imports from this folder, like package.module:function"
        raise GraphError(f"cannot load {spec!r} ({first_line(error)}); {fix}") from error
    try:
        made = factory()
    except Exception as error:
        raise GraphError(f"{spec} failed ({first_line(error)}); it must take no arguments and {RETURNS}") from error
    if isinstance(made, torch.export.ExportedProgram):
        return made, (), None
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        raise GraphError(f"{spec} returned a {type(made).__name__}; it must {RETURNS}")
    model, inputs, *kwargs = made
    return model, inputs if isinstance(inputs, tuple | list) else (inputs,), kwargs[0] if kwargs else None


def _load_file(path: str) -> torch.export.ExportedProgram:
    fix = "give a file from torch.export.save, or MODULE:FUNCTION"
    logged: list[Any] = []  # torch logs the real cause with its traceback, and raises an error that points at the log

    def hold_back(record: logging.LogRecord) -> bool:
        logged.extend(record.exc_info[1:2] if record.exc_info else ())
        return not record.exc_info

    logging.getLogger("torch.export").addFilter(hold_back)
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("archive_format") for name in archive.namelist()):
                raise ValueError("it holds no exported program")
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line([*logged, error][0])
        raise GraphError(f"cannot read {path!r} ({cause}); {fix}") from error
    finally:
        logging.getLogger("torch.export").removeFilter(hold_back)
