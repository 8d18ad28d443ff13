"""Numbers, places and users' names as short, harmless text."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable

from fxpasses.audit.rows import Place


def printable(text: str) -> str:
    """Line breaks and terminal escapes in a name are shown, not obeyed."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def size_text(size: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if size >= 0.9995 * s), ("B", 1))
    return f"{size / scale:.3g} {unit}" if size < 999e9 else f"{size / scale:.0f} {unit}"


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def line_text(place: Place) -> str:
    return os.path.basename(place.location)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def tally(names: Iterable[str]) -> str:
    """In order of first appearance, such as "add, 2 mul"."""
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())
