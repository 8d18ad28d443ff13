import html
import json
import runpy
import subprocess
import sys
import threading
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from tabulate import tabulate_formats
from torch import nn

import fxpasses
from fxpasses.audit import progress
from fxpasses.audit.picture import COLOURS
from fxpasses.audit.rows import KernelTime
from fxpasses.audit.tables import TABLES
from tests.audit.models import bn_inputs, bn_silu

SVG = "{http://www.w3.org/2000/svg}"
ODD = "<b>|&'''\"\n\x1b[2J"


@pytest.fixture(scope="module")
def odd():
    def model(x):
        return {ODD: x * x}

    model.__name__ = ODD
    return fxpasses.audit(model, torch.full((8,), 300.0).half(), run=True)


def test_the_summary_of_a_large_report_fits_one_screen(report):
    times = [KernelTime("fxp_a", (1,), 2.0, 10, 0.5), KernelTime("fxp_b", (2, 3), 6.0, 10, 0.9)]
    large = replace(report, **{name: getattr(report, name) * 100 for name in (*TABLES, "kernels") if name != "times"})
    large.times = times
    lines = str(large).splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 120
    assert "Kernels take 8 microseconds, at 80% of peak bandwidth. Region 2 takes longest: 6, at 90%." in lines
    assert large.table("times").splitlines()[-1].split() == ["fxp_b", "2,", "3", "6.0", "10", "B", "90%"]


def test_grouping_loses_no_row(report):
    counts = [int(line.split()[0]) for line in report.table("casts").splitlines()[2:]]
    assert len(counts) < sum(counts) == len(report.casts) == len(report.table("casts", group=False).splitlines()) - 2


@pytest.mark.parametrize("format", tabulate_formats)
def test_every_table_renders_in_every_format(odd, format):
    for name in TABLES:
        text = odd.table(name, format)
        assert "\x1b" not in text
        assert "fp16" in text or name not in ("casts", "outputs", "errors")


def test_names_stay_text(odd):
    name = f"output[{ODD!r}]"
    assert json.loads(odd.to_json(), parse_constant=pytest.fail)["errors"] == [
        {"name": name, "dtype": "fp16", "fxpasses": "inf", "eager": "inf", "absolute": False}
    ]
    for format in ("html", "unsafehtml"):
        assert html.escape(name) in odd.table("outputs", format)
    assert r"\<b>\|\&" in odd.table("outputs", "github")
    assert "\x1b" not in str(odd)
    assert next(ElementTree.fromstring(odd.picture()).iter(f"{SVG}text")).text == "<b>|&'''\"\\n\\x1b[2J"
    assert "<b>" not in odd.script(1)


def test_json_has_every_row(report):
    document = json.loads(report.to_json())
    assert [len(document[name]) for name in TABLES] == [len(getattr(report, name)) for name in TABLES]
    assert document["options"]["casts"] == "promotion"


def test_the_picture_boxes_each_region_and_dashes_each_dropped_rounding(report, tmp_path):
    report.save_picture(tmp_path / "graph.svg")
    root = ElementTree.parse(tmp_path / "graph.svg").getroot()
    rectangles = [rectangle.attrib for panel in root.findall(f"{SVG}g") for rectangle in panel.iter(f"{SVG}rect")]
    assert sum(r.get("class") == "region" for r in rectangles) == len(report.regions)
    assert {COLOURS["fp16"], COLOURS["fp32"]} <= {r.get("fill") for r in rectangles}
    dashed = [r for r in rectangles if "stroke-dasharray" in r and r["stroke"] == COLOURS["fp16"]]
    assert len(dashed) >= sum(not cast.kept and not cast.exact for cast in report.casts) > 0
    assert "norm.running_mean" in [text.text for text in root.iter(f"{SVG}text")]


def test_bad_requests_get_one_line_and_write_nothing(report, tmp_path):
    for request, message in [
        (lambda: report.table("cats"), "unknown table 'cats'"),
        (lambda: report.table("casts", "excel"), "unknown table format 'excel'"),
        (lambda: replace(report, ran=False).table("errors"), "run=True"),
        (lambda: report.save_region(0, tmp_path / "region.py"), "no region 0; use a number from 1 to"),
        (lambda: report.save_picture(tmp_path / "graph.png"), "end it in .svg"),
        (lambda: report.save_picture(tmp_path / "missing" / "graph.svg"), "cannot write"),
    ]:
        with pytest.raises(fxpasses.OptionError, match=message):
            request()
    assert list(tmp_path.iterdir()) == []


def test_progress_names_the_current_stage(monkeypatch):
    lines, printed = [], threading.Event()
    monkeypatch.setattr(progress, "INTERVAL", 0.001)
    monkeypatch.setattr(
        progress, "print", lambda line, **_: (lines.append(line), "planning" in line and printed.set()), raising=False
    )
    with progress.show_progress(True) as announce:
        announce("planning")
        assert printed.wait(60)
    lines.clear()
    fxpasses.audit(nn.Tanh(), torch.ones(3), progress=False)
    assert lines == []


def test_a_saved_region_compiles_without_fxpasses(tmp_path):
    pytest.importorskip("cupy")
    report = fxpasses.audit(bn_silu, *bn_inputs())
    report.save_region(1, tmp_path / "region.py")
    alone = "import runpy, sys; sys.modules['fxpasses'] = None; runpy.run_path('region.py', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", alone], cwd=tmp_path, capture_output=True, text=True)
    assert f"compiled {report.regions[0].kernel}" in done.stdout, done.stderr


@pytest.mark.gpu
def test_a_saved_region_gives_what_the_real_kernel_gives(tmp_path):
    def fn(x):
        return (x * 3).softmax(1)

    report = fxpasses.audit(fn, torch.randn(64, 512, device="cuda").half()[:, :256])
    report.save_region(1, tmp_path / "region.py")
    tensors = runpy.run_path(str(tmp_path / "region.py"))["main"]()
    ((kernel, _),) = report.kernels
    (x,), (result,) = ([tensors[node.name] for node in nodes] for nodes in (kernel.inputs, kernel.outputs))
    assert x.stride() == (512, 1)
    assert torch.equal(result, torch.compile(fn, backend=fxpasses.backend)(x))
