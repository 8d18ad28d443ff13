import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["passes.md", "precision.md", "architecture.md"])
def test_examples_run_and_their_assertions_hold(page):
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})
