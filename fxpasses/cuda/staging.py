"""Transposed operands: read along their own fast axis into shared memory, and used from there."""

from __future__ import annotations

import math

from fxpasses.cuda.frame import array, c_type, unrolled
from fxpasses.cuda.plan import ceil_div, staging_pitch, tile_columns
from fxpasses.cuda.scope import lane_axis
from fxpasses.cuda.tile import Tile
from fxpasses.fusion.index import Axis, Poly
from fxpasses.fusion.ir import Value


def stage(tile: Tile, lines: list[str]) -> dict[Value, str]:
    """Appends the staging to `lines`, and says where lane `l` of item `k` finds each operand."""
    plan, frame, text = tile.plan, tile.frame, tile.frame.text
    columns, rows = tile_columns(tile.demand, plan), plan.items * plan.height
    lanes = math.gcd(rows, 16 // tile.layout.staged[0].dtype.itemsize)
    ragged = not tile.rows.multiple_of(lanes)
    lane, vectors = lane_axis(lanes), rows // lanes + ragged
    coordinates = tile.coordinates(tile.layout.columns, Poly.of(Axis(tile.columns, "column")))
    start = Poly.of(Axis(Poly.of(vectors), "y")) * lanes
    if ragged:
        start -= tile.misalignment(tile.layout.staged[0].attr, tile.layout.looped, coordinates, lanes)
    top = Poly.of(Axis(tile.parts, "part")) * rows
    coordinates |= tile.coordinates(tile.layout.looped, top + start + lane)
    room = f"fxp::minimum((I){text(tile.rows - top)}, (I){rows}) - start"
    place = [
        f"const int i = thread + u * {plan.threads}, x = i / {vectors}u, y = i % {vectors}u;",
        f"const I column = {tile.first_column} + x;",
        f"if (x >= {columns} || column >= {tile.end_column}) continue;",
        f"const int start = {text(start)}, first = fxp::maximum(-start, 0);",
        f"const int last = fxp::minimum((I)({room}), (I){lanes});",
        "if (last <= 0) continue;",
    ]
    loader, writer = (tile.scope(list(place), coordinates, lane, ragged=ragged) for _ in range(2))
    exists = "if (l >= first && l < last) " * ragged
    offset = f"fxp::minimum(unsigned({tile.offset}), {columns - 1}u)" if tile.ragged else f"({tile.offset})"
    count, staged = ceil_div(columns * vectors, plan.threads), {}
    for value in tile.layout.staged:
        pitch, fetch, name = staging_pitch(plan, value.dtype.itemsize), loader.fetch(value.attr), frame.name("f")
        shared = frame.shared(c_type(value.dtype), columns * pitch * value.dtype.itemsize)
        lines.append(array(fetch.type, name, count))
        loader.lines.append(fetch.statement.replace("{}", f"{name}[u]"))
        element = writer.bind(f"{name}[u]{fetch.unpack}", fetch.varies)
        writer.lines.append(writer.each(f"{exists}{shared}[x * {pitch} + start + l] = {element};"))
        staged[value] = f"{shared}[{offset} * {pitch} + k * {plan.height} + ty]"
    lines += [*unrolled(count, loader.lines), *unrolled(count, writer.lines), "__syncthreads();"]
    return staged
