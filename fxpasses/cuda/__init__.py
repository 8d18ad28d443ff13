"""Region to plan to source to cubin to launch. Only `gpu` and `nvrtc` import cupy, and only when a kernel is built."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch.fx import GraphModule

from fxpasses.cuda.launcher import make_launchers
from fxpasses.cuda.program import Program, Target, build_program
from fxpasses.errors import FxPassesError
from fxpasses.fusion import Schedule


class _Cuda:
    device_type = "cuda"

    def launchers(self, schedule: Schedule) -> list[Any]:
        if importlib.util.find_spec("cupy") is None:
            major = (torch.version.cuda or "13").partition(".")[0]
            raise FxPassesError(f"fxpasses runs its CUDA kernels through cupy: pip install cupy-cuda{major}x")
        from fxpasses.cuda.gpu import gpu

        return make_launchers(schedule, gpu)


GPU: Target = _Cuda()


def compile_graph(gm: GraphModule, target: Target = GPU) -> Program:
    """Compile a flat functional ATen graph. Its inputs must have the dtypes, shapes and strides it was traced with."""
    return build_program(gm, target)


__all__ = ["GPU", "Program", "Target", "compile_graph"]
