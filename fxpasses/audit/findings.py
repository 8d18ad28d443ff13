"""Turns the records that the stages left into the rows of a report."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from torch.fx import Node

from fxpasses._torch import input_index, output_roles, size_hint
from fxpasses.audit import rows
from fxpasses.audit.capture import Capture, Piece
from fxpasses.audit.measuring import Measurements
from fxpasses.audit.picture import Panel
from fxpasses.audit.report import Report
from fxpasses.audit.rows import Place, operator_label, type_name
from fxpasses.audit.targets import Planner
from fxpasses.audit.traffic import UnfusedTraffic, is_transparent, model_operator
from fxpasses.fusion import Kernel, Schedule
from fxpasses.fusion.ir import lead_access, val
from fxpasses.passes.records import CastRecord, Site


def collect(capture: Capture, measured: Measurements | None) -> Report:
    target: Planner = capture.target
    report = Report(capture.example.title, capture.options, target.device_type, target.card, ran=measured is not None)
    report.breaks = [rows.GraphBreak(why, Place.of(site)) for site, why in capture.breaks]
    for number, piece in enumerate(capture.pieces, 1):
        _add_piece(report, piece, f" {number}" if len(capture.pieces) > 1 else "", target)
    if measured:
        _add_measurements(report, measured, target)
    return report


def _add_piece(report: Report, piece: Piece, suffix: str, target: Planner) -> None:
    def graph_name(backward: bool) -> str:
        return ("backward" if backward else "forward") + suffix

    records = piece.graphs[0].records
    report.casts += [_cast(cast, graph_name(cast.site.backward)) for cast in records.casts]
    for record in records.promotions:
        types = (
            type_name(record.stored),
            type_name(record.computed),
            type_name(record.accumulated) if record.accumulated else None,
        )
        name, place = operator_label(record.operator), Place.of(record.site)
        report.promotions.append(rows.Promotion(graph_name(record.site.backward), name, *types, place))
    report.outputs += _outputs(piece, suffix)
    inputs = _input_names(piece)
    for graph in piece.graphs:
        name = graph_name(graph.kind == "backward")
        report.graphs.append(name)
        if graph.program is None:
            calls = [(node, "no tensor of this graph is on the model's device") for node in graph.gm.graph.nodes]
        else:
            calls = [(call.node, call.reason) for call in graph.program.schedule.calls]
            report.panels.append(Panel(name, graph.gm.graph, graph.program.schedule, len(report.regions) + 1, inputs))
            _add_regions(report, graph.program.schedule, name, target)
        report.aten += [
            rows.AtenCall(name, operator_label(node.target), why, Place.of(Site.of(node)))
            for node, why in calls
            if node.op.startswith("call") and node.target is not operator.getitem and "_assert" not in str(node.target)
        ]


def _input_names(piece: Piece) -> dict[str, str]:
    """The user's names for the placeholders. Backward calls a saved input what forward does."""
    inputs = piece.graphs[0].gm.graph.find_nodes(op="placeholder")
    return {node.name: piece.names.get(("gradient", input_index(node)), node.name) for node in inputs}


def _cast(cast: CastRecord, graph: str) -> rows.Cast:
    why = cast.reason
    if cast.rounding and cast.exact:  # its fate is that of the rounding it follows
        why = "it widens a rounding that stays" if cast.kept else "it undoes a rounding that was removed"
    types = type_name(cast.source), type_name(cast.target)
    return rows.Cast(graph, *types, cast.origin, cast.exact, cast.kept, why, Place.of(cast.site))


def _outputs(piece: Piece, suffix: str) -> Iterator[rows.Output]:
    """A joint graph returns forward's outputs and then backward's, so a record's place is like [1][5]."""
    roles = [output_roles(graph.gm) for graph in piece.graphs]
    for record in piece.graphs[0].records.outputs:
        *half, position = map(int, re.findall(r"\d+", record.output))
        if role := roles[half[0] if half else 0][position]:
            kind, index = role
            name = (
                piece.names.get(role) or f"{'result' if kind == 'output' else 'input'} {index} of graph{suffix or ' 1'}"
            )
            name = f"gradient of {name}" if kind == "gradient" else name
            yield rows.Output(name, type_name(record.expected), type_name(record.delivered), record.repair)


def _add_regions(report: Report, schedule: Schedule, graph: str, target: Planner) -> None:
    unfused = UnfusedTraffic(schedule, graph.startswith("backward"))
    for kernel in schedule.kernels:
        source = target.sources[kernel]
        for region, plan in zip(kernel.regions, source.plans, strict=True):
            nodes = [node for node in region.nodes if not is_transparent(node)] or region.nodes
            row = rows.Region(
                number=len(report.regions) + 1,
                graph=graph,
                kernel=source.name,
                operators=tuple({model_operator(node): unfused.label(node) for node in sorted(nodes)}.values()),
                shape=tuple(map(size_hint, val(lead_access(region.accesses).tensor).shape)),
                plan=plan.describe(len(region.phases)),
                bytes_before=unfused.of(region.nodes),
                bytes_after=region.bytes,
                place=_main_place(nodes),
            )
            report.regions.append(row)
            report.kernels.append((kernel, source))


def _main_place(nodes: Sequence[Node]) -> Place:
    """The one that most of the region's work comes from."""
    places = Counter(Place.of(Site.of(node)) for node in nodes)
    return max(places, key=lambda place: (bool(place.location), places[place]))


def _add_measurements(report: Report, measured: Measurements, target: Planner) -> None:
    report.errors, report.no_errors_because = measured.errors, measured.no_errors_because
    regions: dict[Kernel, list[rows.Region]] = {}
    for region, (kernel, _) in zip(report.regions, report.kernels, strict=True):
        regions.setdefault(kernel, []).append(region)
    if measured.eager_overflow:
        report.overflows.append(measured.eager_overflow)
    if measured.kernel_overflow:
        kernel, fault = measured.kernel_overflow
        first = regions[kernel][0]
        name = " and ".join(f"region {r.number} ({', '.join(dict.fromkeys(r.operators))})" for r in regions[kernel])
        report.overflows.append(rows.Overflow("fxpasses", first.graph, name, *fault, first.place))
    for own in regions.values():
        if time := measured.microseconds.get(own[0].kernel):
            size, numbers = sum(region.bytes_after for region in own), tuple(region.number for region in own)
            report.times.append(
                rows.KernelTime(own[0].kernel, numbers, time, size, size / time / target.peak_bandwidth)
            )
