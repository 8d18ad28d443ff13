"""A report on one screen, however large the model."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy

from fxpasses.audit.rows import Cast, Place
from fxpasses.audit.tables import TABLES, table
from fxpasses.audit.text import counted, line_text, printable, shorten, size_text

if TYPE_CHECKING:
    from fxpasses.audit.report import Report

WIDTH = 120
MOST = 5  # rows of any one list


def summarise(report: Report) -> str:
    sections = [_heading(report), _casts(report), _precision(report), _fusion(report), _measured(report)]
    names = [name for name in TABLES if getattr(report, name)]
    blocks = [*map(list, sections), [f"Tables: {', '.join(names)}"]]
    return "\n\n".join("\n".join(map(_fit, block)) for block in blocks if block)


def _fit(line: str) -> str:
    if line.startswith(" "):  # a table's
        return shorten(line, WIDTH)
    return textwrap.fill(printable(line), WIDTH, subsequent_indent="  ", max_lines=2, placeholder="...")


def _common(names: Iterable[str], most: int = MOST) -> str:
    counts = Counter(names).most_common()
    others = sum(count for _, count in counts[most:])
    return ", ".join(
        [*(f"{count} {name}" for name, count in counts[:most]), *[counted(others, "other")] * bool(others)]
    )


def _at(place: Place) -> str:
    return f" at {line_text(place)}: {place.code}".removesuffix(": ") if place.location else ""


def _heading(report: Report) -> Iterator[str]:
    passes = " and ".join(dict.fromkeys(graph.split()[0] for graph in report.graphs))
    yield f"Audit of {report.model}: {passes}, casts={report.options.casts!r}, math={report.options.math!r}"
    if report.device == "cuda":
        yield f"Kernels are planned for the {report.planned_for}."
    else:
        plans = f"with plans for the {report.planned_for}"
        yield f"The model is on {report.device}. It is audited as if it were fused, {plans}."
    if pieces := sum(graph.startswith("forward ") for graph in report.graphs):
        first = f"; the first is{_at(report.breaks[0].place)}" if report.breaks else ""
        yield f"Graph breaks cut it into {pieces} graphs{first}"


def _casts(report: Report) -> Iterator[str]:
    if not report.casts:
        yield "Casts: none"
        return
    removed = sum(not cast.kept for cast in report.casts)
    inexact = [cast for cast in report.casts if not cast.exact]
    gone = sum(not cast.kept for cast in inexact)
    yield f"Casts: {len(report.casts)}, {removed} removed. Of the {len(inexact)} inexact ones, {gone} removed."
    kinds: dict[tuple[str, str, str], list[Cast]] = {}
    for cast in sorted(report.casts, key=lambda cast: (cast.exact, cast.origin == "promotion")):
        kinds.setdefault((cast.source, cast.target, cast.origin), []).append(cast)
    rows = []
    for (source, target, origin), casts in list(kinds.items())[: MOST + 3]:
        kept = [cast.why for cast in casts if cast.kept]
        why = Counter(kept).most_common(1)[0][0] if kept else ""
        exact = "yes" if casts[0].exact else "no"
        rows.append([f"{source} to {target}", origin, exact, str(len(kept)), str(len(casts) - len(kept)), why])
    yield from _indented(table(rows, ["cast", "origin", "exact", "kept", "removed", "most are kept because"]))
    if len(kinds) > len(rows):
        yield f"  and {counted(len(kinds) - len(rows), 'other kind')}"


def _indented(text: str) -> list[str]:
    return [f"  {line}" for line in text.splitlines()]


def _precision(report: Report) -> Iterator[str]:
    yield f"Promotions: {_common(row.operator for row in report.promotions) or 'none'}"
    wrong = sum(output.delivered != output.expected for output in report.outputs)
    repaired = sum(bool(output.repair) for output in report.outputs)
    verdict = f"{wrong} differ from eager's dtype" if wrong else "all have eager's dtype"
    what = "Outputs and gradients" if any(graph.startswith("backward") for graph in report.graphs) else "Outputs"
    repairs = f", {repaired} after a repair" if repaired else ""
    yield f"{what}: {_common(output.delivered for output in report.outputs) or 'none'}; {verdict}{repairs}"


def _fusion(report: Report) -> Iterator[str]:
    rows = []
    for direction in dict.fromkeys(graph.split()[0] for graph in report.graphs):
        own = [pair for pair in zip(report.regions, report.kernels, strict=True) if pair[0].graph.startswith(direction)]
        before, after = sum(r.bytes_before for r, _ in own), sum(r.bytes_after for r, _ in own)
        counts = (
            len(own),
            len({kernel for _, (kernel, _) in own}),
            sum(c.graph.startswith(direction) for c in report.aten),
        )
        rows.append([direction, *map(str, counts), size_text(before), size_text(after)])
    yield "Fusion, with the bytes that the fused operators move:"
    yield from _indented(table(rows, ["graph", "regions", "kernels", "in ATen", "before", "after"]))
    for why, _ in Counter(call.why for call in report.aten).most_common(3):
        yield f"In ATen, as {why}: {_common((call.operator for call in report.aten if call.why == why), 3)}"


def _measured(report: Report) -> Iterator[str]:
    if not report.ran:
        return
    if report.no_errors_because:
        yield f"No errors are given: {report.no_errors_because}"
    elif report.errors:
        how = "" if report.device == "cuda" else ", with the regions evaluated by torch operators"
        yield f"Relative error against float64{how}:"
        yield from _indented(_errors(report))
    for run, step in (("eager", "operator in eager"), ("fxpasses", "kernel of fxpasses")):
        first = next((overflow for overflow in report.overflows if overflow.run == run), None)
        if first is None:
            yield f"No {step} overflows a half type or makes a NaN."
        else:
            what = f"{first.operator}, {first.graph},{_at(first.place)}".removesuffix(",")
            yield f"First {first.dtype} {first.value} in {run}: {what}"
    if report.times:
        total, slowest = sum(t.microseconds for t in report.times), max(report.times, key=lambda t: t.microseconds)
        share = sum(t.share_of_peak * t.microseconds for t in report.times) / total
        yield (
            f"Kernels take {total:.0f} microseconds, at {share:.0%} of peak bandwidth. "
            f"Region {slowest.regions[0]} takes longest: {slowest.microseconds:.0f}, at {slowest.share_of_peak:.0%}."
        )


def _errors(report: Report) -> str:
    rows = []
    for kind, most in (("output", MOST - 1), ("gradient", 2)):
        errors = [error for error in report.errors if error.name.startswith(kind) and not error.absolute]
        if len(errors) <= most:
            rows += [[shorten(e.name, 60), f"{e.fxpasses:.2e}", f"{e.eager:.2e}"] for e in errors]
            continue
        ours, eager = [e.fxpasses for e in errors], [e.eager for e in errors]
        for label, pick in (("median", numpy.median), ("worst", numpy.max)):
            rows.append([f"{label} of {len(errors)} {kind}s", f"{pick(ours):.2e}", f"{pick(eager):.2e}"])
    return table(rows, ["result", "fxpasses", "eager"])
