"""The graphs as an SVG: one row for each value, in the order they run, and its edges in lanes on the left.

That layout takes linear time and stays readable at thousands of nodes, which a general graph layout does not.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from torch.fx import Graph, Node

from fxpasses._torch import size_hint
from fxpasses.audit.rows import Place, Region, operator_label, type_name
from fxpasses.audit.text import line_text, printable, shape_text, shorten, size_text, tally
from fxpasses.fusion import Kernel, Schedule
from fxpasses.fusion.lowering import call_of
from fxpasses.passes.operators import cast_source
from fxpasses.passes.origins import origin_of
from fxpasses.passes.records import Site
from fxpasses.passes.rounding import removable_rounding
from fxpasses.rewrites.nodes import tensors

COLOURS = {"fp16": "#e69f00", "bf16": "#cc79a7", "fp32": "#56b4e9", "fp64": "#009e73", "other": "#b0b0b0"}
ROW, LANE, MARGIN, PILL, TEXT = 20, 12, 16, 230, 560
LONGEST_EDGE = 150 * ROW  # a value from further up is drawn again, or the lanes would fill the page
STYLE = """text { font: 12px 'DejaVu Sans Mono', Menlo, Consolas, monospace; fill: #111 } .note { fill: #666 }
.title { font-weight: bold } path { fill: none; stroke-width: 1.6 } .region { fill: #f5f5f5; stroke: #444 }"""


@dataclass(frozen=True)
class Panel:
    name: str
    graph: Graph
    schedule: Schedule
    first_region: int
    input_names: dict[str, str]


@dataclass(eq=False)
class _Row:
    node: Node
    y: int
    operands: list[_Row]
    note: str = ""
    readers: list[_Row] = field(default_factory=list)
    lane: int = 0


def draw(title: str, panels: Sequence[Panel], regions: Sequence[Region]) -> str:
    parts = [_text(MARGIN, 24, title, "title")]
    for index, (name, colour) in enumerate([*COLOURS.items(), ("removed cast", COLOURS["other"])]):
        parts += _pill(MARGIN + 110 * index, 48, 100, name, colour, removed=name not in COLOURS)
    x, height = 0, 80
    for panel in panels:
        layout = _Layout(panel, regions)
        parts += [f'<g transform="translate({x} 0)">', *layout.shapes(), "</g>"]
        x, height = x + layout.width + 2 * MARGIN, max(height, layout.y + MARGIN)
    size = f'width="{max(x, 700)}" height="{height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        f"<style>{STYLE}</style>",
        f'<rect {size} fill="#fff"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


class _Layout:
    def __init__(self, panel: Panel, regions: Sequence[Region]) -> None:
        self.panel, self.base = panel, panel.schedule.roles.base
        self.y = 90
        self.rows: list[_Row] = []
        self.boxes: list[tuple[int, int, Region]] = []
        self._computed: dict[Node, _Row] = {}
        self._returned = set(map(self.base, panel.graph.output_node().all_input_nodes))
        described = iter(regions[panel.first_region - 1 :])
        for step in panel.schedule.steps:
            if isinstance(step, Kernel):
                for region in step.regions:
                    top, self.y = self.y + ROW // 2 + 4, self.y + 2 * ROW + 6
                    self._add(sorted(region.nodes), "")
                    self.boxes.append((top, self.y + ROW // 2 + 2, next(described)))
                    self.y += 6
            elif step.node.target is not operator.getitem:
                self._add([step.node], "ATen")
        self.left = MARGIN + LANE * (self._assign_lanes() + 1)
        self.width = self.left + PILL + TEXT

    def _source(self, node: Node) -> Node:
        """Views and the picking of one result are not drawn."""
        return call_of(self.base(node))

    def _add(self, nodes: Sequence[Node], note: str) -> None:
        inputs: dict[Node, _Row] = {}  # drawn again for each step
        for node in nodes:
            if self.base(node) is not node or not tensors(node):
                continue
            operands = []
            for source in dict.fromkeys(map(self._source, node.all_input_nodes)):
                earlier = self._computed.get(source)
                if earlier and self.y - earlier.y < LONGEST_EDGE:
                    operands.append(earlier)
                elif tensors(source):
                    if source not in inputs:
                        inputs[source] = self._row(source, [], "from above" if earlier else "input")
                    operands.append(inputs[source])
            self._computed[node] = self._row(node, operands, note)

    def _row(self, node: Node, operands: list[_Row], note: str) -> _Row:
        self.y += ROW
        row = _Row(node, self.y, operands, note)
        for operand in operands:
            operand.readers.append(row)
        self.rows.append(row)
        return row

    def _assign_lanes(self) -> int:
        """A value keeps its lane until its last reader, which may take it over."""
        busy: set[int] = set()
        for row in self.rows:
            freed = [operand.lane for operand in row.operands if operand.readers[-1] is row]
            busy.difference_update(freed)
            row.lane = min(freed) if freed else next(lane for lane in itertools.count() if lane not in busy)
            busy.update([row.lane] if row.readers else [])
        return max((row.lane for row in self.rows), default=0) + 1

    def shapes(self) -> list[str]:
        parts = [_text(MARGIN, 84, self.panel.name, "title")]
        for top, bottom, region in self.boxes:
            box = f'x="{MARGIN - 8}" y="{top}" width="{self.width - MARGIN + 8}" height="{bottom - top}" rx="6"'
            moved = f"{size_text(region.bytes_before)} before, {size_text(region.bytes_after)} after"
            parts.append(f'<rect class="region" {box}/>')
            parts.append(_text(self.left, top + 16, f"region {region.number}: {tally(region.operators)}", "title"))
            parts.append(_text(self.left, top + 32, f"{region.plan}; {moved}", "note"))
        for row in self.rows:
            for reader in row.readers:
                start, end = self._x(row), self._x(reader)
                path = f"M{start} {row.y}V{reader.y - 12}Q{start} {reader.y} {end} {reader.y}"
                parts.append(f'<path d="{path}" stroke="{_colour(row.node)}"/>')
        for row in self.rows:
            parts.append(f'<circle cx="{self._x(row)}" cy="{row.y}" r="4" fill="{_colour(row.node)}" stroke="#444"/>')
            parts += self._label(row)
        return parts

    def _x(self, row: _Row) -> int:
        return self.left - LANE * (row.lane + 1)

    def _label(self, row: _Row) -> list[str]:
        node, tensor = row.node, tensors(row.node)[0]
        name = (
            operator_label(node.target)
            if node.op.startswith("call")
            else self.panel.input_names.get(node.name, node.name)
        )
        if cast_source(node) is not None:
            name = f"cast ({origin_of(node)})"
        returned = not self._returned.isdisjoint([node, *(u for u in node.users if u.target is operator.getitem)])
        place = Place.of(Site.of(node)) if node.op.startswith("call") else Place("", "", "")
        facts = [type_name(tensor.dtype), shape_text(map(size_hint, tensor.shape)), row.note]
        facts += ["output" * (returned and row is self._computed.get(node)), line_text(place), place.module]
        note = _text(self.left + PILL + 8, row.y + 4, shorten("  ".join(filter(None, facts)), 74), "note")
        pill = _pill(self.left, row.y, PILL, shorten(name, 30), _colour(node), removed=self._is_removed(node))
        return [
            f"<g><title>{escape(printable(f'{node.name} {place.location} {place.code}'))}</title>",
            *pill,
            note,
            "</g>",
        ]

    def _is_removed(self, node: Node) -> bool:
        """A rounding that was dropped, or the widening after one."""
        source = cast_source(node)
        marks = map(removable_rounding, (node, self.base(source))) if source is not None else ()
        return any(mark is not None and mark.kept is False for mark in marks)


def _colour(node: Node) -> str:
    return COLOURS.get(type_name(tensors(node)[0].dtype), COLOURS["other"])


def _text(x: int, y: int, text: str, style: str = "") -> str:
    content = escape(printable(shorten(text, 108)))
    return f'<text x="{x}" y="{y}" class="{style}" xml:space="preserve">{content}</text>'


def _pill(x: int, y: int, width: int, label: str, colour: str, *, removed: bool) -> list[str]:
    paint = f'fill="#fff" stroke="{colour}" stroke-dasharray="4 2"' if removed else f'fill="{colour}" fill-opacity=".6"'
    box = f'<rect x="{x}" y="{y - 8}" width="{width}" height="16" rx="4" {paint}/>'
    return [box, _text(x + 6, y + 4, label, "note" * removed)]
