"""What the passes need to know about an ATen operator: is it a cast, a move, arithmetic, or a test of a value?"""

from __future__ import annotations

import operator
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from fxpasses._torch import OpOverload
from fxpasses.passes.values import has_packed_strides, listed, same_layout, tensor_of

aten = torch.ops.aten
_TO_COPY = aten._to_copy.default


class Kind(Enum):
    CAST = auto()
    VIEW = auto()  # rearranges its first operand, whatever the type
    COPY = auto()  # clone and cat
    SELECT = auto()  # picks each element from one of its operands
    POINTWISE = auto()
    REDUCTION = auto()  # scans and operators with a reduction inside too
    METADATA = auto()  # reads sizes or types, never values
    OTHER = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPARISONS = _names("eq ne lt le gt ge")
# Eager rounds a scalar operand of these to the tensor's type, and the result jumps if that is skipped.
ROUND_SCALARS = COMPARISONS | _names("fmod remainder")
# These compare with a scalar that eager rounds on some devices and not on others.
THRESHOLDS = _names("threshold threshold_backward hardshrink hardshrink_backward hardtanh_backward softshrink_backward")
# Floating results that jump with the input, so a rounding before them is as visible as before a comparison.
_STEPS = ROUND_SCALARS | _names(
    "floor ceil round trunc frac sign sgn heaviside copysign floor_divide nan_to_num threshold hardshrink"
)
# Their first operand is a gradient, and the second is compared.
_MASKED_GRADIENTS = _names(
    """threshold_backward hardshrink_backward hardtanh_backward softshrink_backward hardswish_backward
    hardsigmoid_backward leaky_relu_backward elu_backward"""
)

_KINDS = {
    Kind.CAST: _names("_to_copy to type_as convert_element_type"),
    Kind.VIEW: _names(
        """alias detach view _unsafe_view reshape flatten unflatten permute transpose t movedim expand broadcast_to
        squeeze unsqueeze slice select narrow diagonal unfold split split_with_sizes chunk unbind contiguous"""
    ),
    Kind.COPY: _names("clone cat stack"),
    Kind.SELECT: _names("where masked_fill"),
    # Beyond those that torch tags as pointwise.
    Kind.POINTWISE: THRESHOLDS
    | _MASKED_GRADIENTS
    | _names("rsub floor_divide hardswish softplus_backward mish_backward"),
    Kind.REDUCTION: _names(
        """sum nansum mean prod var std var_mean std_mean amax amin aminmax max min argmax argmin any all logsumexp
        linalg_vector_norm cumsum cumprod softmax log_softmax _softmax _log_softmax layer_norm group_norm"""
    ),
    Kind.METADATA: _names("sym_size sym_numel sym_stride _assert_tensor_metadata"),
    # Tagged as pointwise, but their meaning depends on the type, or they return their operand.
    Kind.OTHER: _names("nextafter frexp ldexp float_power equal positive rrelu conj_physical _conj_physical"),
}


@cache
def operator_name(target: Any) -> str:
    """The name of an ATen operator without its overload, and "" for any other target."""
    known = isinstance(target, OpOverload) and (
        target.namespace == "aten" or target is torch.ops.prims.convert_element_type.default
    )
    return target.overloadpacket.__name__ if known else ""


@cache
def _kind(target: Any) -> Kind:
    name = operator_name(target)
    if not name or target._schema.is_mutable or target is aten.view.dtype or target is aten.where.default:
        return Kind.OTHER
    tagged = Kind.POINTWISE if torch.Tag.pointwise in target.tags else Kind.OTHER
    listed = next((kind for kind, names in _KINDS.items() if name in names), tagged)
    return tagged if name in ("max", "min") and tagged is Kind.POINTWISE else listed


def kind_of(node: Node) -> Kind:
    if node.op != "call_function":
        return Kind.OTHER
    if node.target is operator.getitem:  # one piece of a split
        source = node.args[0]
        return Kind.VIEW if isinstance(source, Node) and kind_of(source) is Kind.VIEW else Kind.OTHER
    return _kind(node.target)


@cache
def _defaults(target: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in target._schema.arguments}


def named_arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, with defaults filled in."""
    arguments = (defaults := _defaults(node.target)).copy()
    arguments.update(zip(defaults, node.args, strict=False), **node.kwargs)
    return arguments


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_used_as_tuple(node: Node) -> bool:
    """Whether it has several results, and a reader takes them all at once."""
    several = isinstance(node.meta["val"], (list, tuple))
    return several and any(user.target is not operator.getitem for user in node.users)


def cast_source(node: Node) -> Node | None:
    """The operand of a cast in any spelling, or None if the node is none or changes the device or layout too."""
    if (node.target is not _TO_COPY and kind_of(node) is not Kind.CAST) or not (args := node.args):
        return None
    source: Any = args[0]
    before, after = tensor_of(source), tensor_of(node)
    if before is None or after is None:
        return None
    if node.target is _TO_COPY and tuple(node.kwargs) == ("dtype",):
        return source
    arguments = named_arguments(node)
    if before.device != after.device or arguments.get("pin_memory"):
        return None
    if arguments.get("memory_format") in (None, torch.preserve_format) or same_layout(before, after):
        return source
    return source if has_packed_strides(after, before) else None


def moved_operands(node: Node) -> list[Node]:
    """The operands whose values a view, clone or cat passes on unchanged. Empty for any other node."""
    kind = kind_of(node)
    if kind not in (Kind.VIEW, Kind.COPY) or not node.args:
        return []
    operands = listed(node.args[0])
    if kind is Kind.COPY and any(
        tensor_of(n) is None or n.meta["val"].dtype != node.meta["val"].dtype for n in operands
    ):
        return []
    return operands


def observation(reader: Node, value: Node) -> str | None:
    """How `reader` would show whether `value` had been rounded, beyond the last digits of a result."""
    name = operator_name(reader.target)
    if reader.target is aten.view.dtype:
        return "bit-cast"
    if name in ("isinf", "isnan", "isfinite", "isposinf", "isneginf", "nan_to_num"):
        return "tested for inf or NaN"
    if name in COMPARISONS or (name in _MASKED_GRADIENTS and value in reader.args[1:]):
        return "compared"
    results = listed(reader.meta.get("val"))
    if any(isinstance(r, torch.Tensor) and not (r.is_floating_point() or r.is_complex()) for r in results):
        return "cast to an integer" if kind_of(reader) is Kind.CAST else "compared"
    if name in _STEPS or reader.kwargs.get("rounding_mode"):
        return f"read by {name}, a step function"
    return None
