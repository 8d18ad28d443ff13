"""Loads whose lanes are near each other but not in a row: strided, repeated, reversed or interleaved."""

from __future__ import annotations

from typing import NamedTuple

from fxpasses.fusion.index import Poly

MAX_SURPLUS = 3  # elements loaded for each lane; they all wait in registers


class Words(NamedTuple):
    width: int  # elements in each
    starts: list[Poly]
    places: list[int]  # of each lane's element, with the words laid end to end


def covering_words(addresses: list[Poly], offset: int, itemsize: int) -> Words | None:
    """The fewest aligned words that hold these elements, if that saves a load. The tensor starts at `offset`."""
    best, fewest = None, len(set(addresses))
    for width in (n for n in (2, 4, 8, 16) if n * itemsize <= 16):
        rests = [rest for address in addresses if (rest := ((address + offset) % width).constant) is not None]
        if len(rests) < len(addresses):
            break
        own = [address - rest for address, rest in zip(addresses, rests, strict=True)]
        starts = list(dict.fromkeys(own))
        if len(starts) < fewest and len(starts) * width <= MAX_SURPLUS * len(addresses):
            places = [starts.index(start) * width + rest for start, rest in zip(own, rests, strict=True)]
            best, fewest = Words(width, starts, places), len(starts)
    return best
