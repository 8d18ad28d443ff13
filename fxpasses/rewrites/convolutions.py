"""Convolutions: split their bias off so that it fuses; run half ones in channels-last, and 1x1 ones as products."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxpasses.passes.batch_norm_calls import batch_norm_call
from fxpasses.passes.builder import Builder
from fxpasses.passes.dtypes import HALF_TYPES
from fxpasses.passes.operators import named_arguments, operator_name
from fxpasses.passes.values import dense_strides, same_strides, size_hint
from fxpasses.rewrites.nodes import Predicate, aten, on_device, tensors, value
from fxpasses.rewrites.strides import Relayout

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
SMALL_CHANNELS = 64
FOLLOW_THEIR_INPUT = (
    *("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "avg_pool2d", "avg_pool2d_backward"),
    *("upsample_nearest2d", "upsample_nearest2d_backward", "upsample_bilinear2d", "upsample_bilinear2d_backward"),
)


def _calls(gm: GraphModule, op: Any, device_type: str) -> list[Any]:
    return [node for node in gm.graph.find_nodes(op="call_function", target=op) if on_device(node, device_type)]


def split_bias(gm: GraphModule, device_type: str) -> None:
    """With cuDNN, ATen adds the bias and sums its gradient in kernels of their own."""
    build = Builder(gm.graph)
    for node in _calls(gm, FORWARD, device_type):
        x, weight, bias, *rest = node.args
        if bias is not None:
            build.before(node)
            column = build(aten.view.default, bias, [-1] + [1] * (value(weight).dim() - 2))
            plain = build.node(FORWARD, (x, weight, None, *rest), {}, build.inference.like(value(node)))
            build.replace(node, build.node(aten.add.Tensor, (plain, column), {}, value(node)))
    for node in _calls(gm, BACKWARD, device_type):
        gradient, wanted = node.args[0], node.args[-1]
        if wanted[2]:
            build.before(node)
            for item in [user for user in node.users if user.args[1] == 2]:
                build.replace(item, build(aten.sum.dim_IntList, gradient, [0, *range(2, value(gradient).dim())]))
            node.args = (*node.args[:-1], [*wanted[:2], False])
            node.meta["val"] = (*value(node)[:2], None)
            if not node.users:
                gm.graph.erase_node(node)


def use_channels_last(gm: GraphModule, device_type: str, fusible: Predicate) -> None:
    """Tensor cores want channels last; given NCHW, cuDNN transposes every operand and result of every call."""
    forward, backward = ([*filter(_is_half_2d, _calls(gm, op, device_type))] for op in (FORWARD, BACKWARD))
    if not _pays(forward):
        return
    chosen = {*forward, *backward}
    copies: dict[Node, Node] = {}  # forward and backward share them

    def rewrite(build: Builder, node: Any) -> Node | None:
        if node not in chosen:
            return None
        images = node.args[: 2 if node.target is FORWARD else 3]
        others = [image for image in images if not _is_channels_last(value(image))]
        for image in others:
            if image not in copies:
                copies[image] = build(aten.clone.default, image, memory_format=torch.channels_last)
        return build(node.target, *(copies.get(image, image) for image in images), *node.args[len(images) :])

    def takes_any_layout(node: Node) -> bool:
        return fusible(node) or operator_name(node.target) in FOLLOW_THEIR_INPUT or batch_norm_call(node) is not None

    Relayout(gm, rewrite, takes_any_layout).run()


def use_matrix_products(gm: GraphModule, device_type: str) -> None:
    """A 1x1 convolution in channels-last is a matrix product, and cuBLAS takes less of the host's time than cuDNN."""
    build = Builder(gm.graph)

    def matrix(image: Node) -> Node:
        return build(aten.view.default, build(aten.permute.default, image, [0, 2, 3, 1]), [-1, value(image).shape[1]])

    def replace(old: Node, a: Node, b: Node, rows_of: Node) -> None:
        shape = [build.size(rows_of, 0), *value(old).shape[1:]]
        product = build(aten.mm.default, a, b)
        build.replace(old, build(aten.as_strided.default, product, shape, list(value(old).stride())))

    for node in filter(_is_product, _calls(gm, FORWARD, device_type)):
        x, weight = node.args[:2]
        build.before(node)
        replace(node, matrix(x), build(aten.t.default, matrix(weight)), x)
    for node in filter(_is_product, _calls(gm, BACKWARD, device_type)):
        gradient, x, weight = node.args[:3]
        build.before(node)
        rows = matrix(gradient)
        for result in list(node.users):
            if not result.users:
                gm.graph.erase_node(result)
            elif result.args[1] == 0:
                replace(result, rows, matrix(weight), gradient)
            else:
                replace(result, build(aten.t.default, rows), matrix(x), weight)
        gm.graph.erase_node(node)


def _is_product(node: Node) -> bool:
    call = named_arguments(node)
    weight, operands = value(call["weight"]), [value(operand) for operand in node.all_input_nodes]
    images = [x for x in (*operands, *tensors(node)) if isinstance(x, torch.Tensor)]
    if not _is_half_2d(node) or not all(type(n) is int and n for x in images for n in (*x.shape[1:], *x.stride())):
        return False
    plain = {*call["stride"], *weight.shape[2:], call["groups"]} == {1} and not any(call["padding"])
    # cuDNN pads rows that are off the 16-byte grid, which pays unless there is only one pixel.
    aligned = weight.shape[0] % 8 == weight.shape[1] % 8 == 0 or images[0].shape[2:] == (1, 1)
    return plain and aligned and not call["transposed"] and all(map(_is_channels_last, images))


def _is_half_2d(node: Node) -> bool:
    return value(node.args[0]).dim() == 4 and value(node.args[0]).dtype in HALF_TYPES


def _is_channels_last(image: torch.Tensor) -> bool:
    return same_strides(image.shape, image.stride(), dense_strides(image.shape, (0, 2, 3, 1)))


def _pays(convolutions: list[Any]) -> bool:
    """Inductor's exceptions: groups of several channels, and networks that are narrow throughout."""
    channels = [[size_hint(n) for n in value(node.args[1]).shape[:2]] for node in convolutions]
    grouped = any(node.args[-1] != 1 and width > 1 for node, (_, width) in zip(convolutions, channels, strict=True))
    return not grouped and any(max(pair) > SMALL_CHANNELS for pair in channels)
