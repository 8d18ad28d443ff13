"""Fixes the sizes of weights that are passed as plain tensors, as torch does for parameters.

`dynamic=True` makes symbols of them, and a norm of unknown width cannot sum its weight's gradient in the same kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from fxpasses._torch import every_size_is_a_guess


def fix_weight_sizes(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """For Dynamo's graph. If such a size does change, Dynamo compiles once more, and then it stays a symbol."""
    if not every_size_is_a_guess(example_inputs):
        return
    values = {node: node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")}
    inputs = {node: x for node, x in values.items() if isinstance(x, Tensor) and not x.is_nested}
    widths = {str(n) for x in inputs.values() for n in x.shape[1:]}
    for node, x in inputs.items():
        scales_a_norm = any(getattr(user.target, "__name__", "").endswith("_norm") for user in node.users)
        if x.ndim == 1 and str(x.shape[0]) in widths and (scales_a_norm or (x.requires_grad and x.is_leaf)):
            int(x.shape[0])  # adds the guard
