"""What happens to precision and memory traffic in a model: the stages' records as tables, JSON and a picture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxpasses._torch import private_dynamo
from fxpasses.audit.capture import Capture
from fxpasses.audit.example import Example
from fxpasses.audit.findings import collect
from fxpasses.audit.measuring import measure
from fxpasses.audit.progress import show_progress
from fxpasses.audit.report import Report
from fxpasses.audit.targets import Planner
from fxpasses.errors import OptionError
from fxpasses.options import Options


def audit(
    model: Any,
    /,
    *example_inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    run: bool = False,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Report how fxpasses would compile `model(*example_inputs, **kwargs)`, leaving the model as it was.

    `model` is a module, a function or an exported program. With `run`, the example also runs, for its errors against
    float64, its first overflow and, on a GPU, its kernels' times. The options are those of the backend.
    """
    parsed = Options.parse(options)
    for name, flag in {"run": run, "progress": progress}.items():
        if not isinstance(flag, bool):
            raise OptionError(f"{name} is {flag!r}; use True or False")
    example = Example(model, example_inputs, kwargs)
    with show_progress(progress) as announce, private_dynamo():
        if run:
            capture, measured = measure(example, parsed, announce)
        else:
            capture, measured = Capture(example, parsed, Planner(example.device), announce), None
            capture.trace()
        announce("collecting the records")
        return collect(capture, measured)


__all__ = ["Report", "audit"]
