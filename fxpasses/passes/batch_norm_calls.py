"""Every overload of batch norm read into one form, and the types and strides that eager gives its results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxpasses._torch import is_channels_last_like, size_hint
from fxpasses.passes.operators import named_arguments, operator_name
from fxpasses.passes.values import Inference, dense_strides, dtype_of, listed, same_strides, tensor_of

# Whether an overload trains, unless an argument says so.
_FORWARD = {
    "batch_norm": True,
    "native_batch_norm": True,
    "cudnn_batch_norm": True,
    "miopen_batch_norm": True,
    "_batch_norm_impl_index": True,
    "_batch_norm_with_update": True,
    "_batch_norm_with_update_functional": True,
    "_batch_norm_no_update": False,
    "_native_batch_norm_legit": True,
    "_native_batch_norm_legit_functional": True,
    "_native_batch_norm_legit_no_training": False,
}
_BACKWARD = (
    "batch_norm_backward",
    "native_batch_norm_backward",
    "cudnn_batch_norm_backward",
    "miopen_batch_norm_backward",
    "_batch_norm_impl_index_backward",
)


@dataclass(frozen=True)
class BatchNormCall:
    input: Node
    weight: Node | None
    bias: Node | None
    running_mean: Node | None
    running_var: Node | None
    training: bool
    momentum: Any
    eps: Any
    functional: bool  # the new running statistics are its last two results; otherwise they are written in place
    gradient: Node | None  # this and the rest belong to backward
    saved_mean: Node | None
    saved_invstd: Node | None


def batch_norm_call(node: Node) -> BatchNormCall | None:
    name = operator_name(node.target) if node.op == "call_function" else ""
    if (name not in _FORWARD and name not in _BACKWARD) or "out" in str(node.target).rpartition(".")[2]:
        return None
    arguments = named_arguments(node)

    def first(*names: str, default: Any = None) -> Any:
        return next((arguments[name] for name in names if name in arguments), default)

    if tensor_of(arguments["input"]) is None:
        return None
    return BatchNormCall(
        input=arguments["input"],
        weight=first("weight"),
        bias=first("bias"),
        running_mean=first("running_mean"),
        running_var=first("running_var"),
        training=first("training", "train", "update", default=_FORWARD.get(name, True)),
        momentum=first("momentum", "exponential_average_factor"),
        eps=first("eps", "epsilon"),
        functional=name.endswith("_functional"),
        gradient=first("grad_out", "grad_output"),
        saved_mean=first("save_mean"),
        saved_invstd=first("save_invstd", "save_var", "save_var_transform"),  # cuDNN's "var" is 1 / std too
    )


def eager_results(call: BatchNormCall, traced: Any, inference: Inference) -> Any:
    """Correct what fake tensors get wrong. Returns `traced` itself if it is right."""
    results = listed(traced)
    corrected = list(results)

    def retype(index: int, dtype: torch.dtype) -> None:
        if results[index] is not None and results[index].dtype != dtype:
            corrected[index] = inference.like(results[index], dtype)

    if call.functional and call.running_mean and call.running_var:
        retype(-2, dtype_of(call.running_mean))
        retype(-1, dtype_of(call.running_var))
    x = call.input.meta["val"]
    if x.device.type == "cpu":
        parameters = [n for n in (call.weight, call.bias, call.running_mean, call.running_var) if n is not None]
        for index in range(1, min(3, len(results))):
            retype(index, dtype_of((parameters or [call.input])[0]))
        strides = _cpu_strides(x, call.gradient)
        if results[0] is not None and not same_strides(x.shape, results[0].stride(), strides):
            corrected[0] = inference.like(results[0], strides=strides)
    if all(new is old for new, old in zip(corrected, results, strict=True)):
        return traced
    return tuple(corrected) if isinstance(traced, (list, tuple)) else corrected[0]


def _cpu_strides(x: torch.Tensor, gradient: Node | None) -> list[Any]:
    """The CPU kernels write contiguous or channels-last results, whatever the order of the input's dimensions."""
    shape, strides = [size_hint(n) for n in x.shape], [size_hint(n) for n in x.stride()]
    channels_last = [0, *range(2, x.dim()), 1]
    # With dimensions of size one, packed channels-last operands can fail torch's usual test.
    operands = [x, gradient.meta["val"]] if gradient else [x]
    packed = all(same_strides(shape, tensor.stride(), dense_strides(shape, channels_last)) for tensor in operands)
    if is_channels_last_like(shape, strides) or (packed and x.dim() in (4, 5)):
        return dense_strides(x.shape, channels_last)
    return dense_strides(x.shape, range(x.dim()))
