"""The options that every entry point shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fxpasses.errors import OptionError

CAST_POLICIES = ("exact", "promotion", "all")
MATH_MODES = ("fp32", "native", "half")


def check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"unknown {what} {value!r}; use one of {', '.join(map(repr, choices))}")


@dataclass(frozen=True)
class Options:
    """`math` is a mode, or a map from submodule names to modes in which "" names the whole model."""

    casts: str = "promotion"
    math: str | Mapping[str, str] = "fp32"
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        check_choice("casts policy", self.casts, CAST_POLICIES)
        if isinstance(self.math, Mapping):
            for name, mode in self.math.items():
                if not isinstance(name, str):
                    kind = type(name).__name__
                    raise OptionError(f"math has a key of type {kind}; use a submodule's name, like 'encoder.mlp'")
                check_choice("math mode", mode, MATH_MODES)
            # A copy, so that later edits to the caller's map change nothing.
            object.__setattr__(self, "math", dict(self.math))
        else:
            check_choice("math mode", self.math, MATH_MODES)
        if not isinstance(self.cuda_graphs, bool):
            raise OptionError(f"cuda_graphs is {self.cuda_graphs!r}; use True or False")

    def __hash__(self) -> int:
        math = self.math if isinstance(self.math, str) else frozenset(self.math.items())
        return hash((self.casts, math, self.cuda_graphs))

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None = None) -> Options:
        """Build from keyword arguments or from torch.compile's `options`, rejecting unknown names."""
        names = tuple(field.name for field in fields(cls))
        for name in options or {}:
            check_choice("option", name, names)
        return cls(**(options or {}))
