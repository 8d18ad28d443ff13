"""What the passes did to a graph, kept on its module for the audit. Read it with `records_of(gm)`."""

from __future__ import annotations

import copy
import os
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxpasses.passes.dtypes import holds
from fxpasses.passes.math_modes import innermost_module
from fxpasses.passes.origins import Origin, origin_of
from fxpasses.passes.rounding import Rounding
from fxpasses.passes.values import dtype_of

_KEY = "fxpasses_records"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAME = re.compile(r'File "([^"]*)", line (\d+), in [^\n]*(?:\n +(?!File ")([^\n]*))?')


@dataclass(frozen=True, slots=True)
class Site:
    """Where a node came from."""

    node: str
    backward: bool
    stack_trace: str = field(repr=False)
    module: str = ""  # as named_modules() names it

    @classmethod
    def of(cls, node: Node) -> Site:
        backward = node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
        return cls(node.name, backward, node.meta.get("stack_trace") or "", innermost_module(node))

    def _frame(self) -> tuple[str, str, str] | None:
        frames = [frame for frame in _FRAME.findall(self.stack_trace) if not frame[0].startswith(_PACKAGE)]
        outside_torch = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
        return (outside_torch or frames or [None])[-1]

    @property
    def location(self) -> str:
        """The innermost "file:line" outside torch and fxpasses, or "" if the tracer recorded none."""
        frame = self._frame()
        return f"{frame[0]}:{frame[1]}" if frame else ""

    @property
    def code(self) -> str:
        """The text of that line."""
        frame = self._frame()
        return frame[2] if frame else ""


@dataclass(frozen=True, slots=True)
class CastRecord:
    site: Site
    source: torch.dtype
    target: torch.dtype
    origin: Origin
    removed: bool
    why: str
    rounding: Rounding | None = None  # set if the fusion stage has the last word

    @classmethod
    def of(cls, cast: Node, why: str, *, removed: bool, rounding: Rounding | None = None) -> CastRecord:
        source = dtype_of(cast.all_input_nodes[0])
        return cls(Site.of(cast), source, dtype_of(cast), origin_of(cast), removed, why, rounding)

    @property
    def exact(self) -> bool:
        """Whether the cast leaves every value as it was."""
        return holds(self.target, self.source)

    @property
    def kept(self) -> bool:
        """A marked rounding, and the widening after it, count as kept until the fusion stage drops them."""
        return not self.removed and (self.rounding is None or self.rounding.kept is not False)

    @property
    def reason(self) -> str:
        return (self.rounding.reason if self.rounding else "") or self.why


@dataclass(frozen=True, slots=True)
class PromotionRecord:
    site: Site
    operator: str
    stored: torch.dtype
    computed: torch.dtype
    accumulated: torch.dtype | None  # None unless it reduces


@dataclass(frozen=True, slots=True)
class OutputRecord:
    site: Site
    output: str  # its place among the outputs, such as "[0]['logits']"
    expected: torch.dtype
    delivered: torch.dtype
    repair: str  # "" if it needed none


@dataclass
class Records:
    remaining_casts: list[CastRecord] = field(default_factory=list)
    removed_casts: list[CastRecord] = field(default_factory=list)
    promotions: list[PromotionRecord] = field(default_factory=list)
    outputs: list[OutputRecord] = field(default_factory=list)

    @property
    def casts(self) -> list[CastRecord]:
        return self.remaining_casts + self.removed_casts


def records_of(gm: GraphModule) -> Records:
    """The records of a module, those of its higher-order operators' bodies included."""
    return gm.meta.setdefault(_KEY, Records())


def copy_records(meta: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's meta whose records can grow without touching the original's."""
    lists = vars(meta.get(_KEY, Records()))
    return meta | {_KEY: Records(**{name: copy.copy(items) for name, items in lists.items()})}
