import re
from pathlib import Path

from fxpasses.__main__ import main
from tests.passes import test_docs


def test_examples_and_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test_docs.test_examples_run_and_their_assertions_hold("audit.md")
    page = (Path(__file__).parents[2] / "docs" / "audit.md").read_text()
    assert {main(command.split()) for command in re.findall(r"^python -m fxpasses (.*)", page, re.MULTILINE)} == {0}
