"""FX to FX, for speed alone: changes to a functional ATen graph that pay once its small operators are fused."""

from __future__ import annotations

from torch.fx import GraphModule

from fxpasses.rewrites.convolutions import split_bias, use_channels_last, use_matrix_products
from fxpasses.rewrites.in_place import update_in_place
from fxpasses.rewrites.nodes import Predicate
from fxpasses.rewrites.products import pad_products
from fxpasses.rewrites.reductions import regroup_reductions
from fxpasses.rewrites.sharing import share_casts


def rewrite_for_speed(gm: GraphModule, device_type: str, fusible: Predicate) -> None:
    """In place, before promotion. Outputs keep their values, dtypes and strides."""
    share_casts(gm)
    split_bias(gm, device_type)
    use_channels_last(gm, device_type, fusible)
    pad_products(gm, device_type, fusible)
    use_matrix_products(gm, device_type)


def rewrite_for_partitioning(gm: GraphModule, device_type: str, fusible: Predicate) -> None:
    """In place, once forward and backward are apart. Afterwards the graph is no longer functional."""
    regroup_reductions(gm, fusible)
    update_in_place(gm, device_type, fusible)
