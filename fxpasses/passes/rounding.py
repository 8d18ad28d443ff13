"""The mark that cast cancelling leaves on a rounding which may go if its result is never stored."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

KEY = "fxpasses_rounding"


@dataclass(eq=False)
class Rounding:
    """One removable narrowing cast. Copies of its node share the mark, so forward and backward agree."""

    kept: bool | None = None  # None until the first region that computes it decides
    reason: str = ""


def removable_rounding(node: Node) -> Rounding | None:
    return node.meta.get(KEY)
