"""Saves a kernel as a script that needs only torch and cupy."""

from __future__ import annotations

import pprint
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from fxpasses._torch import size_hint
from fxpasses.cuda.source import Source, full_text
from fxpasses.errors import FxPassesError
from fxpasses.fusion.index import Poly
from fxpasses.fusion.ir import Value, span_of, val
from fxpasses.fusion.schedule import Kernel

_SCRIPT = '''"""One fxpasses kernel on random inputs. Without a GPU it is only compiled."""

import struct
import tempfile
from pathlib import Path

import cupy
import numpy as np
import torch
from cupy_backends.cuda.api import driver
from cupy_backends.cuda.libs import nvrtc

LAUNCH = {launch}
PARAMETERS = {parameters}
SOURCE = {source}


def make(name, dtype, shape, strides, span):
    dtype = getattr(torch, dtype)
    memory = torch.rand(span, device="cuda") + 0.5 * dtype.is_floating_point  # integers are 0, a valid index
    return memory.to(dtype).as_strided(shape, strides)


def main():
    present = torch.cuda.is_available()
    architecture = cupy.cuda.Device().compute_capability if present else "90"
    program = nvrtc.createProgram(SOURCE, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, ("--std=c++17", f"-arch=sm_{{architecture}}"))
    except nvrtc.NVRTCError:
        raise SystemExit(nvrtc.getProgramLog(program)) from None
    print(f"compiled {{LAUNCH['name']}} for sm_{{architecture}}")
    if not present:
        return {{}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(nvrtc.getCUBIN(program) + bytes(1))
        kernel = cupy.RawModule(path=str(Path(folder, "kernel.cubin"))).get_function(LAUNCH["name"])
        kernel.max_dynamic_shared_size_bytes = LAUNCH["shared"]
    if LAUNCH["cluster"] > 8:
        driver.funcSetAttribute(kernel.kernel.ptr, 14, 1)
    torch.manual_seed(0)
    tensors = {{p["name"]: make(**p) for p in PARAMETERS if isinstance(p, dict)}}
    words = [tensors[p["name"]].data_ptr() if isinstance(p, dict) else p for p in PARAMETERS]
    packed = b"".join(struct.pack("d" if isinstance(word, float) else "q", word) for word in words)
    record = np.frombuffer(packed, [("bytes", f"V{{len(packed)}}")])
    kernel.kernel((LAUNCH["blocks"],), (LAUNCH["threads"],), (record,), LAUNCH["shared"], None, LAUNCH["cooperative"])
    torch.cuda.synchronize()
    for name in LAUNCH["results"]:
        print(name, tuple(tensors[name].shape), "mean", tensors[name].double().mean().item())
    return tensors


if __name__ == "__main__":
    main()
'''


def reproducer(kernel: Kernel, source: Source) -> str:
    """The script's text. Sizes are those that the graph was traced with."""
    launch = {
        "name": source.name,
        "blocks": source.blocks.hint,
        "threads": source.threads,
        "shared": source.shared_bytes,
        "cluster": source.cluster,
        "cooperative": source.cooperative,
        "results": [tensor.name for tensor in kernel.stores],
    }
    parameters = list(map(_example, source.parameters))
    if size := source.scratch_bytes:
        parameters.append({"name": "<scratch>", "dtype": "uint8", "shape": [size], "strides": [1], "span": size})
    return _SCRIPT.format(
        launch=pprint.pformat(launch, sort_dicts=False),
        parameters=pprint.pformat(parameters, width=120, sort_dicts=False),
        source=f"r'''\n{full_text(source)}'''",
    )


def _example(parameter: Node | Poly | Value) -> Any:
    if isinstance(parameter, Poly):
        return parameter.hint
    if isinstance(parameter, Value):
        number = 1 if isinstance(parameter.attr, Node) else parameter.attr[1]
        return float(number) if parameter.dtype.is_floating_point else int(number)
    x: torch.Tensor = val(parameter)
    return {
        "name": parameter.name,
        "dtype": str(x.dtype).removeprefix("torch."),
        "shape": list(map(size_hint, x.shape)),
        "strides": list(map(size_hint, x.stride())),
        "span": span_of(parameter).hint,
    }


def compile_failure(kernel: Kernel, source: Source, log: str) -> FxPassesError:
    path = Path(tempfile.mkdtemp(prefix="fxpasses-"), f"{source.name}.py")
    path.write_text(reproducer(kernel, source), encoding="utf-8")
    results = ", ".join(tensor.name for tensor in kernel.stores)
    return FxPassesError(f"the region that computes {results} did not compile; {path} reproduces it\n{log}")
