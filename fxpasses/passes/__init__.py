"""FX to FX: cast origins, promotion, cast cancelling and output dtypes."""

from fxpasses.passes.frontends import copy_module, to_aten
from fxpasses.passes.origins import stamp_origins
from fxpasses.passes.pipelines import optimize, prepare_for_fusion
from fxpasses.passes.records import records_of
from fxpasses.passes.standalone import CancelCasts, EnforceOutputDtypes, PromoteBatchNorm, PromoteHalfOps

__all__ = [
    "CancelCasts",
    "EnforceOutputDtypes",
    "PromoteBatchNorm",
    "PromoteHalfOps",
    "copy_module",
    "optimize",
    "prepare_for_fusion",
    "records_of",
    "stamp_origins",
    "to_aten",
]
