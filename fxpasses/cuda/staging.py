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
    lanes = math.gcd(rows, 16 // tile.layout.staged[0].dtype.itemsize, *tile.rows.terms.values())
    lane, vectors = lane_axis(lanes), rows // lanes
    place = [
        f"const int i = thread + u * {plan.threads}, x = i / {vectors}u, y = i % {vectors}u;",
        f"const I column = tile * {columns} + x, row = part * {vectors} + y;",
        f"if (x >= {columns} || column >= {text(tile.columns)} || row >= {text(tile.rows // lanes)}) continue;",
    ]
    coordinates = tile.coordinates(tile.layout.columns, Poly.of(Axis(tile.columns, "column")))
    coordinates |= tile.coordinates(tile.layout.looped, Poly.of(Axis(tile.rows // lanes, "row")) * lanes + lane)
    loader, writer = (tile.scope(list(place), coordinates, lane) for _ in range(2))
    count, staged = ceil_div(columns * vectors, plan.threads), {}
    for value in tile.layout.staged:
        pitch, fetch, name = staging_pitch(plan, value.dtype.itemsize), loader.fetch(value.attr), frame.name("f")
        shared = frame.shared(c_type(value.dtype), columns * pitch * value.dtype.itemsize)
        lines.append(array(fetch.type, name, count))
        loader.lines.append(fetch.statement.replace("{}", f"{name}[u]"))
        element = writer.bind(f"{name}[u]{fetch.unpack}", fetch.varies)
        writer.lines.append(writer.each(f"{shared}[x * {pitch} + y * {lanes} + l] = {element};"))
        staged[value] = f"{shared}[({tile.offset}) * {pitch} + k * {plan.height} + ty]"
    lines += [*unrolled(count, loader.lines), *unrolled(count, writer.lines), "__syncthreads();"]
    return staged
