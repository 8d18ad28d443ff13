import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from fxpasses.__main__ import main
from tests.audit.models import small

SMALL = "tests.audit.models:small"


def test_json_alone_reaches_stdout_and_cupy_is_not_needed():
    program = "import runpy, sys; sys.modules['cupy'] = None; runpy.run_module('fxpasses', run_name='__main__')"
    command = [sys.executable, "-c", program, "audit", SMALL, "--run", "--math", "1=native", "--json", "-"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert [promotion["operator"] for promotion in document["promotions"]] == ["tanh"]
    assert len(document["errors"]) == 1


def test_an_exported_file_gives_tables_and_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, x = small()
    torch.export.save(torch.export.export(model, (x,)), "m.pt2")
    files = "--json a.json --picture a.svg --save-region 1 a.py"
    assert main(f"audit m.pt2 --casts exact --table all --format github {files}".split()) == 0
    assert "the exact policy keeps every rounding" in capsys.readouterr().out
    assert json.loads(Path("a.json").read_text())["regions"][0]["kernel"] in Path("a.py").read_text()
    assert "region 1: tanh, sigmoid" in Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "arguments are required: model"),
        ("missing.pt2", "No such file"),
        ("text.pt2", "not a zip file"),
        ("weights.pt2", "holds no exported program"),
        ("damaged.pt2", "cannot read 'damaged.pt2'"),
        ("no_such_module:f", "No module named"),
        ("tests.audit.models:missing", "no attribute 'missing'"),
        ("tests.audit.models:bn_silu", "must take no arguments"),
        ("tests.audit.models:only_a_model", "returned a Net"),
        (f"{SMALL} --casts some", "unknown casts policy"),
        (f"{SMALL} --math 0=quarter", "unknown math mode"),
        (f"{SMALL} --table errors", "--run"),
        (f"{SMALL} --format excel", "unknown table format"),
        (f"{SMALL} --json nowhere/a.json", "a folder that exists"),
        (f"{SMALL} --save-region first a.py", "no region 'first'"),
        ("text.pt2 --json text.pt2", "is the model"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("text.pt2").write_text("not a model")
    torch.save({}, "weights.pt2")
    with zipfile.ZipFile("damaged.pt2", "w") as archive:
        archive.writestr("damaged/archive_format", "pt2")
    assert main(["audit", *arguments.split()]) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
