"""Transposed operands: copied along their own fast axis into shared memory, and used from there."""

from __future__ import annotations

from typing import Any

from fxpasses.cuda.frame import c_type, unrolled
from fxpasses.cuda.plan import column_words, staged_columns, staged_words, staging_pitch
from fxpasses.cuda.scope import Scope, lane_axis
from fxpasses.cuda.sizes import ceil_div
from fxpasses.cuda.tile import Tile
from fxpasses.fusion.index import ZERO, Axis, Poly
from fxpasses.fusion.ir import Value


def stage(tile: Tile, lines: list[str]) -> dict[Value, str]:
    """Appends the staging to `lines`, and says where lane `l` of item `k` finds each operand."""
    places = {value: _copy(tile, value, lines) for value in tile.layout.staged}
    lines += ["commit_copies();", "await_copies<0>();", "__syncthreads();"]
    return places


def _copy(tile: Tile, value: Value, lines: list[str]) -> str:
    """Each column's rows go in whole aligned words, so they start as far into the first as they do in memory."""
    plan, layout, text = tile.plan, tile.layout, tile.frame.text
    columns, rows, lanes = staged_columns(tile.demand, plan), plan.items * plan.height, 16 // value.dtype.itemsize
    top = Poly.of(Axis(tile.parts, "part")) * rows if tile.parts != 1 else ZERO

    def skew(column: dict[Any, Poly]) -> Poly:
        return (tile.misalignment(value.attr, layout.looped, column, lanes) + top) % lanes

    coordinates = tile.coordinates(layout.columns, Poly.of(Axis(tile.columns, "column")))
    skewed = skew(coordinates) != 0
    words = column_words(plan, value.dtype.itemsize, skewed)
    start, lane = Poly.of(Axis(Poly.of(words), "y")) * lanes - skew(coordinates), lane_axis(lanes)
    coordinates |= tile.coordinates(layout.looped, top + start + lane)
    room = f"min((I){text(tile.rows - top)}, (I){rows}) - {text(start)}"
    head = [
        f"const int i = thread + u * {plan.threads}, x = i / {words}u, y = i % {words}u;",
        f"const I column = {tile.first_column} + x;",
        f"if (x >= {columns} || column < 0 || column >= {tile.end_column}) continue;",
        f"const Lanes lanes = lanes_in_run<{lanes}, I>({text(start)}, {room});",
        "if (!lanes) continue;",
    ]
    scope = tile.scope(head, coordinates, lane, ragged=skewed or not tile.rows.multiple_of(lanes))
    shared = tile.frame.shared(f"Packed<{c_type(value.dtype)}, {lanes}>", 16 * staged_words(columns, words, plan))
    word = f"({{0}} * {words} + {{0}} / {plan.vector}u * {staging_pitch(words, plan) - words * plan.vector})"
    slot = f"{shared}[{word.format('x')} + y]"
    copy = None if value.attr.mask else scope.fetch(value.attr).copy
    scope.lines.append(copy.replace("{}", slot) if copy else f"{slot} = pack({_zero_if_masked(scope, value)});")
    lines += unrolled(ceil_div(columns * words, plan.threads), scope.lines)
    row = f"{text(skew(tile.column))} + k * {plan.height} + ty"
    return f"(({c_type(value.dtype)}*)({shared} + {word.format(f'({tile.offset})')}))[{row}]"


def _zero_if_masked(scope: Scope, load: Value) -> str:
    """Its readers' lanes run the other way, and count on a zero where all of theirs are masked."""
    inside, varies = scope.condition(load.attr.mask)
    if not varies:
        return scope.vector(load)
    return scope.define(load.dtype, f"{inside} ? {scope.value(load)} : cast<{c_type(load.dtype)}>(0)", True).name
