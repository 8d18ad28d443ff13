"""The result of an audit, and the forms it can be read in."""

from __future__ import annotations

import json
import math
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fxpasses.audit import rows
from fxpasses.audit.picture import Panel, draw
from fxpasses.audit.summary import summarise
from fxpasses.audit.tables import TABLES, check_table, render
from fxpasses.cuda.reproducer import reproducer
from fxpasses.cuda.source import Source
from fxpasses.errors import OptionError
from fxpasses.fusion import Kernel
from fxpasses.options import Options


@dataclass(repr=False, eq=False)
class Report:
    """Printing it gives the summary. Each table is also a list of rows, under the table's name."""

    model: str
    options: Options
    device: str  # the type of device that the model is on
    planned_for: str
    ran: bool
    no_errors_because: str = ""
    graphs: list[str] = field(default_factory=list)

    casts: list[rows.Cast] = field(default_factory=list)
    promotions: list[rows.Promotion] = field(default_factory=list)
    outputs: list[rows.Output] = field(default_factory=list)
    regions: list[rows.Region] = field(default_factory=list)
    aten: list[rows.AtenCall] = field(default_factory=list)
    breaks: list[rows.GraphBreak] = field(default_factory=list)
    errors: list[rows.Error] = field(default_factory=list)
    overflows: list[rows.Overflow] = field(default_factory=list)
    times: list[rows.KernelTime] = field(default_factory=list)

    kernels: list[tuple[Kernel, Source]] = field(default_factory=list)  # for each region
    panels: list[Panel] = field(default_factory=list)

    def __repr__(self) -> str:
        return summarise(self)

    def table(self, name: str, format: str = "simple", *, group: bool = True) -> str:
        """In any format of tabulate. With `group`, rows that differ only in their submodule become one."""
        check_table(name, format, ran=self.ran)
        return render(name, getattr(self, name), format, group=group)

    def to_json(self) -> str:
        """Every row of every table. JSON has no inf or NaN, so those are the strings "inf" and "nan"."""

        def finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: str(x) if isinstance(x, float) and not math.isfinite(x) else x for key, x in items}

        facts = ("model", "device", "planned_for", "ran", "no_errors_because", "graphs")
        document = {name: getattr(self, name) for name in facts} | {"options": asdict(self.options)}
        document |= {name: [asdict(row, dict_factory=finite) for row in getattr(self, name)] for name in TABLES}
        return json.dumps(document, indent=1)

    def picture(self) -> str:
        """The graphs as one SVG, coloured by dtype, with a box around each region."""
        return draw(self.model, self.panels, self.regions)

    def script(self, region: int) -> str:
        """A program that needs only torch and cupy, and launches the kernel that this region is in."""
        if type(region) is not int or not 1 <= region <= len(self.regions):
            fix = f"use a number from 1 to {len(self.regions)}" if self.regions else "nothing in this model is fused"
            raise OptionError(f"there is no region {region!r}; {fix}")
        return reproducer(*self.kernels[region - 1])

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        check_picture_path(path)
        save(path, self.picture())

    def save_region(self, region: int, path: str | os.PathLike[str]) -> None:
        save(path, self.script(region))


def check_picture_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".svg":
        raise OptionError(f"the picture is an SVG, but the path is {str(path)!r}; end it in .svg")


def save(path: str | os.PathLike[str], text: str) -> None:
    """A write that fails leaves an older file whole."""
    target = Path(path).resolve()
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            target.write_text(text, encoding="utf-8")
            return
        with tempfile.TemporaryDirectory(dir=target.parent) as private:
            draft = Path(private, target.name)
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
    except OSError as error:
        raise OptionError(f"cannot write {str(path)!r} ({error.strerror}); choose another path") from error
