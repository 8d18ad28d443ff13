"""FX passes and fused CUDA kernels for mixed-precision PyTorch."""

from fxpasses.audit import audit
from fxpasses.backend import aot_compiler, aot_options, backend
from fxpasses.errors import FxPassesError, GraphError, OptionError, OutputDtypeError
from fxpasses.passes import CancelCasts, EnforceOutputDtypes, PromoteBatchNorm, PromoteHalfOps, optimize
from fxpasses.pipeline.fused_module import fuse

__all__ = [
    "CancelCasts",
    "EnforceOutputDtypes",
    "FxPassesError",
    "GraphError",
    "OptionError",
    "OutputDtypeError",
    "PromoteBatchNorm",
    "PromoteHalfOps",
    "aot_compiler",
    "aot_options",
    "audit",
    "backend",
    "fuse",
    "optimize",
]
