"""Thin wrappers around a compiled graph's callable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fxpasses._torch import PlainCall, increment_version, is_any_autocast_enabled, marked_dynamic, no_view_tracking
from fxpasses.cuda.program import as_traced
from fxpasses.errors import GraphError
from fxpasses.passes.values import dense_strides, dim_order, is_dense, signature, size_hint, tensor_of

Boxed = Callable[[list[Any]], Any]  # takes one list and clears it, so that inputs are freed after their last use


def as_boxed(function: Boxed) -> Boxed:
    """AOTAutograd's wrappers pass the mark on only if it is in the instance's own dict."""
    marked: Any = functools.partial(function)
    marked._boxed_call = True
    return marked


def in_aten(gm: GraphModule) -> Boxed:
    def run(args: list[Any]) -> Any:
        inputs = args.copy()
        args.clear()
        # Autograd forbids in-place edits of a view that a compiled forward returns, and a pass may have made it one.
        with no_view_tracking():
            return gm.forward(*inputs)

    return run


def is_tangent(placeholder: Node) -> bool:
    return str(placeholder.target).startswith("tangents")


def without_wrappers(run: Boxed, call: PlainCall, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    """A call that skips AOTAutograd's run-time wrappers, if they would have nothing to do for this inference graph."""
    if is_any_autocast_enabled() or (torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)):
        return None
    if not (call.mutated or call.dynamic):
        return lambda *args: run([*args])

    def noting(*args: Any) -> Any:
        increment_version([args[i] for i in call.mutated])
        return marked_dynamic(run([*args]), call)

    return noting


def describe(tensor: Any, strides: bool = False) -> str:
    if not isinstance(tensor, Tensor):
        return repr(tensor)[:60]
    text = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}"
    return f"{text} with strides {tensor.stride()}" if strides else text


def _fits(actual: Any, traced: Tensor) -> bool:
    """In all that is not symbolic."""
    if not isinstance(actual, Tensor) or actual.layout != traced.layout:
        return False
    if (actual.dtype, actual.device, actual.dim()) != (traced.dtype, traced.device, traced.dim()):
        return False
    strides = [
        (a, b) for a, b, n in zip(actual.stride(), traced.stride(), traced.shape, strict=True) if size_hint(n) > 1
    ]
    return all(a == b for a, b in [*zip(actual.shape, traced.shape, strict=True), *strides] if isinstance(b, int))


def _traced_inputs(gm: GraphModule) -> dict[int, Tensor]:
    inputs = map(tensor_of, gm.graph.find_nodes(op="placeholder"))
    return {index: tensor for index, tensor in enumerate(inputs) if tensor is not None}


def conform_inputs(run: Boxed, gm: GraphModule) -> Boxed:
    """For a backward graph after someone else's forward, which may have saved tensors in other layouts or dtypes."""
    dense = {i: (tensor.dtype, dim_order(tensor)) for i, tensor in _traced_inputs(gm).items() if is_dense(tensor)}

    def conformed(args: list[Any]) -> Any:
        for i, (dtype, order) in dense.items():
            if args[i] is not None and args[i].dim() == len(order):
                args[i] = as_traced(args[i], dtype, tuple(dense_strides(args[i].shape, order)))
        return run(args)

    return as_boxed(conformed)


def check_inputs(run: Boxed, gm: GraphModule) -> Boxed:
    traced = _traced_inputs(gm)
    symbolic = {i: tensor for i, tensor in traced.items() if free_symbols(tensor)}
    shapes = next((tensor.fake_mode.shape_env for tensor in symbolic.values()), None)  # type: ignore[attr-defined]
    guards = shapes and shapes.produce_guards_expression(list(symbolic.values()))
    accepted = set()

    def checked(args: list[Any]) -> Any:
        if (key := signature([args[i] for i in traced])) not in accepted:
            fix = "compile it again for such inputs, or use torch.compile"
            for i, tensor in traced.items():
                is_token = args[i] is None and tensor.shape == (0,)  # it only orders the operators that have effects
                if not (is_token or _fits(args[i], tensor)):
                    given, built = describe(args[i], True), describe(tensor, True)
                    raise GraphError(f"input {i} is {given}, but the graph was compiled for {built}; {fix}")
            if shapes and guards and not shapes.evaluate_guards_expression(guards, [args[i] for i in symbolic]):
                raise GraphError(f"these sizes or strides break what tracing assumed of them; {fix}")
            accepted.add(key)
        return run(args)

    return as_boxed(checked)
