"""Rows as tables, in any format of tabulate."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate, tabulate_formats

from fxpasses.audit.text import line_text, printable, shape_text, shorten, size_text, tally
from fxpasses.errors import OptionError
from fxpasses.options import check_choice

Columns = dict[str, Callable[[Any], str]]
_PLACE: Columns = {
    "module": lambda row: row.place.module,
    "line": lambda row: line_text(row.place),
    "code": lambda row: shorten(row.place.code, 50),
}


def _plain(*names: str) -> Columns:
    return {name: lambda row, name=name: str(getattr(row, name) or "") for name in names}  # type: ignore[misc]


TABLES: dict[str, Columns] = {
    "casts": {
        **_plain("graph"),
        "cast": lambda row: f"{row.source} to {row.target}",
        **_plain("origin"),
        "exact": lambda row: "yes" if row.exact else "no",
        "fate": lambda row: "kept" if row.kept else "removed",
        **_plain("why"),
        **_PLACE,
    },
    "promotions": {**_plain("graph", "operator", "stored", "computed", "accumulated"), **_PLACE},
    "outputs": _plain("name", "expected", "delivered", "repair"),
    "regions": {
        "region": lambda row: str(row.number),
        **_plain("graph"),
        "operators": lambda row: shorten(tally(row.operators), 80),
        "shape": lambda row: shape_text(row.shape),
        "before": lambda row: size_text(row.bytes_before),
        "after": lambda row: size_text(row.bytes_after),
        **_plain("plan"),
        "module": _PLACE["module"],
        "line": _PLACE["line"],
    },
    "aten": {**_plain("graph", "operator", "why"), **_PLACE},
    "breaks": {**_plain("why"), "line": _PLACE["line"], "code": _PLACE["code"]},
    "errors": {
        **_plain("name", "dtype"),
        "fxpasses": lambda row: f"{row.fxpasses:.2e}",
        "eager": lambda row: f"{row.eager:.2e}",
        "note": lambda row: "absolute, as the float64 result is zero" * row.absolute,
    },
    "overflows": {**_plain("run", "graph", "operator", "dtype", "value"), **_PLACE},
    "times": {
        **_plain("kernel"),
        "regions": lambda row: shorten(", ".join(map(str, row.regions)), 30),
        "microseconds": lambda row: f"{row.microseconds:.1f}",
        "moved": lambda row: size_text(row.bytes),
        "of peak": lambda row: f"{row.share_of_peak:.0%}",
    },
}
MEASURED = ("errors", "overflows", "times")
_FIRST_OF_GROUP = ("module", "region")
_COUNTS = ("count", "region", "regions", "kernels", "kept", "removed", "in ATen")
_RIGHT_ALIGNED = (*_COUNTS, "before", "after", "microseconds", "moved", "of peak")

# These two would pass a name on as markup. The tables hold none, so their escaping twins draw the same table.
_ESCAPING = {"unsafehtml": "html", "latex_raw": "latex"}
_MARKDOWN = re.compile(r"[\\|*`<&~$]|\](?=\()|(?<![^\W_])_|_(?![^\W_])")


def _entities(text: str) -> str:
    return re.sub(r"[&<>|\[\]{}*']", lambda match: f"&#{ord(match[0])};", text)


def _backslashes(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)


# For the markup languages in which tabulate escapes nothing.
_ESCAPES: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(("github", "pipe"), _backslashes),
    **dict.fromkeys(("mediawiki", "moinmoin", "jira", "youtrack", "asciidoc"), _entities),
    "rst": lambda text: re.sub(r"[\\|*`]|_(?!\w)", r"\\\g<0>", text),
    "textile": lambda text: text.replace("|", "\N{BROKEN BAR}"),
    "orgtbl": lambda text: text.replace("|", r"\vert{}"),
}


def check_table(name: str, format: str, *, ran: bool) -> None:
    check_choice("table", name, tuple(TABLES))
    check_choice("table format", format, tuple(tabulate_formats))
    if name in MEASURED and not ran:
        raise OptionError(f"the {name} table needs the example to run; audit with run=True, or --run")


def render(name: str, rows: Sequence[Any], format: str, *, group: bool) -> str:
    if group and name == "regions":
        rows = sorted(rows, key=lambda row: -row.bytes_after)
    cells = [{header: cell(row) for header, cell in TABLES[name].items()} for row in rows]
    groups: dict[Any, list[dict[str, str]]] = {}
    for index, row in enumerate(cells):
        key = tuple(text for header, text in row.items() if header not in _FIRST_OF_GROUP)
        groups.setdefault(key if group else index, []).append(row)
    if len(groups) < len(cells):
        cells = [{"count": str(len(members)), **members[0]} for members in groups.values()]
    headers = [header for header in cells[0] if any(row[header] for row in cells)] if cells else list(TABLES[name])
    return table([[row[header] for header in headers] for row in cells], headers, format)


def table(rows: Sequence[Sequence[str]], headers: Sequence[str], format: str = "simple") -> str:
    escape = _ESCAPES.get(format, str)
    return tabulate(
        [[escape(printable(text)) for text in row] for row in rows],
        headers,
        _ESCAPING.get(format, format),
        disable_numparse=True,
        colalign=["right" if header in _RIGHT_ALIGNED else "left" for header in headers] if rows else None,
    )
