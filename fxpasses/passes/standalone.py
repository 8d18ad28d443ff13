"""The passes, in the protocol of `torch.fx.passes.infra`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxpasses._torch import pytree
from fxpasses.errors import OptionError
from fxpasses.options import Options, check_choice
from fxpasses.passes.batch_norm import expand_batch_norms
from fxpasses.passes.cancelling import cancel_casts
from fxpasses.passes.frontends import copy_module, to_aten
from fxpasses.passes.math_modes import Math, check_submodule_names
from fxpasses.passes.metadata import correct_metadata
from fxpasses.passes.origins import graph_modules
from fxpasses.passes.outputs import enforce_outputs, match_outputs, output_values, record_outputs, recorded_outputs
from fxpasses.passes.promotion import promote_half_operators
from fxpasses.passes.records import records_of

Examples = Sequence[Any] | None


class _Pass(PassBase):
    """Edits an ATen graph in place. Any other graph is traced to ATen first, and the result is a new module."""

    def __init__(self, example_inputs: Examples) -> None:
        self.example_inputs = example_inputs
        self.__name__ = type(self).__name__  # PassManager names a failed pass by this

    def call(self, graph_module: GraphModule) -> PassResult:
        gm = to_aten(graph_module, self.example_inputs)
        self._check(gm)
        modified = any([correct_metadata(module.graph) for module in graph_modules(gm)])  # noqa: C419
        recorded_outputs(gm)
        modified |= self._rewrite(gm)
        if not modified:
            return PassResult(graph_module, False)
        for module in graph_modules(gm):
            module.recompile()
        return PassResult(gm, True)

    def _check(self, gm: GraphModule) -> None:
        """Reject bad input before anything is changed."""

    @abstractmethod
    def _rewrite(self, gm: GraphModule) -> bool: ...


class _PromotionPass(_Pass):
    def __init__(self, math: Math = "fp32", *, example_inputs: Examples = None) -> None:
        super().__init__(example_inputs)
        self.math = Options(math=math).math

    def _check(self, gm: GraphModule) -> None:
        check_submodule_names(self.math, gm)


class PromoteBatchNorm(_PromotionPass):
    """Spell out batch norm of fp16 and bf16 tensors, forward and backward: widen, compute in fp32, narrow."""

    def _rewrite(self, gm: GraphModule) -> bool:
        records = records_of(gm)
        return sum(expand_batch_norms(m.graph, records, self.math, for_fusion=False) for m in graph_modules(gm)) > 0


class PromoteHalfOps(_PromotionPass):
    """Spell out the type that each fp16 or bf16 pointwise operator or reduction computes in."""

    def _rewrite(self, gm: GraphModule) -> bool:
        return sum(promote_half_operators(m.graph, records_of(gm), self.math) for m in graph_modules(gm)) > 0


class CancelCasts(_Pass):
    """Remove the casts that `policy` allows: "exact", "promotion" or "all"."""

    def __init__(self, policy: str = "promotion", *, example_inputs: Examples = None) -> None:
        super().__init__(example_inputs)
        self.policy = Options(casts=policy).casts

    def _rewrite(self, gm: GraphModule) -> bool:
        records = records_of(gm)
        records.remaining_casts.clear()
        return sum(cancel_casts(m.graph, records, self.policy, mark_only=False) for m in graph_modules(gm)) > 0


class EnforceOutputDtypes(_Pass):
    """Give the outputs the dtypes they must have, by converting them or, with on_mismatch="raise", by failing.

    `dtypes` is one dtype for all floating outputs, a flat list, or a structure like that of the outputs, with None
    for an output that may be anything. Without it, outputs get the dtypes and strides they had before the first pass.
    """

    def __init__(self, dtypes: Any = None, *, on_mismatch: str = "repair", example_inputs: Examples = None) -> None:
        super().__init__(example_inputs)
        check_choice("on_mismatch", on_mismatch, ("repair", "raise"))
        for dtype in pytree.tree_leaves(dtypes):
            if dtype is not None and not isinstance(dtype, (torch.dtype, torch.Tensor)):
                raise OptionError(f"{dtype!r} is not a dtype; use a torch.dtype such as torch.float16, or None")
        self.dtypes, self.on_mismatch = dtypes, on_mismatch

    @classmethod
    def like(
        cls, gm: GraphModule, *, on_mismatch: str = "repair", example_inputs: Examples = None
    ) -> EnforceOutputDtypes:
        """Enforce the dtypes and strides that the outputs of `gm` have now, before other people's passes run."""
        reference = copy_module(to_aten(gm, example_inputs))
        correct_metadata(reference.graph)
        return cls(output_values(reference), on_mismatch=on_mismatch, example_inputs=example_inputs)

    def _check(self, gm: GraphModule) -> None:
        if self.dtypes is not None:
            match_outputs(self.dtypes, gm)

    def _rewrite(self, gm: GraphModule) -> bool:
        recorded = recorded_outputs(gm)
        expected = recorded if self.dtypes is None else match_outputs(self.dtypes, gm)
        modified = correct_metadata(gm.graph, distrust=True)
        modified |= enforce_outputs(gm, expected, repair=self.on_mismatch == "repair")
        # What was asked for here is what a later run must keep.
        outputs = zip(recorded, expected, output_values(gm), strict=True)
        record_outputs(gm, [old if wanted is None else new for old, wanted, new in outputs])
        return modified
