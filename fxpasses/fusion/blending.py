"""The gradient of linear and cubic resampling. One dimension at a time, each input gathers from the outputs that it
fed, where ATen's kernels add atomically."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxpasses._torch import suggest_memory_format

CUBIC = -0.75  # eager's parameter of the cubic convolution


def heeded_scales(old: Sequence[int], new: Sequence[int], given: Sequence[Any]) -> list[Any] | None:
    """One for each dimension, or None if some of eager's kernels ignore one that is too small to change the size."""
    scales = [*given, *[None] * len(new)][: len(new)]
    ignored = (scale not in (None, 1) and a == b for scale, a, b in zip(scales, new, old, strict=True))
    return None if any(ignored) else scales


def blend_backward(
    taps: int, grad: Tensor, size: list[int], original: list[int], corners: bool, *factors: float | None
) -> Any:
    """An output blends `taps` inputs along each dimension."""
    if not (grad.is_floating_point() and grad.numel() and (scales := heeded_scales(original[2:], size, factors))):
        return NotImplemented
    sides = list(zip(original[2:], size, scales, strict=True))
    if any(factor is not None and outputs != torch.sym_int(inputs * factor) for inputs, outputs, factor in sides):
        return NotImplemented
    layout = suggest_memory_format(grad)
    channels = 1 if layout is torch.contiguous_format else -1  # every step then runs in memory order
    total = grad.movedim(1, channels).to(torch.promote_types(grad.dtype, torch.float32))
    for dim, (inputs, outputs, factor) in enumerate(sides, 2 if channels == 1 else 1):
        if not statically_known_true(inputs == outputs):
            total = _gathered(total, dim, inputs, taps, corners, factor)
    return total.movedim(channels, 1).to(grad.dtype).clone(memory_format=layout)


def _gathered(grad: Tensor, dim: int, inputs: int, taps: int, corners: bool, factor: float | None) -> Tensor:
    """Output `o` lies at `step * (o + centre) - centre` among the inputs, and blends those within `taps / 2` of it."""
    outputs, centre = grad.shape[dim], 0.5 * (not corners)
    if factor and not corners:
        step, stretch, count = 1 / factor, factor, math.ceil(taps * factor)
    elif (span := inputs - int(corners)) and (new_span := outputs - int(corners)):
        step, stretch, count = span / new_span, new_span / span, (taps * new_span + span - 1) // span
    else:
        step, stretch, count = 0, 0, outputs
    me, steps = (torch.arange(n, device=grad.device, dtype=torch.int32) for n in (inputs, count))
    first = (me[:, None].to(grad.dtype) + (centre - taps / 2)) * stretch - centre
    fed = first.ceil().int().clamp(min=0) + steps
    weight = _weight(me[:, None], (fed.to(grad.dtype) + centre) * step - centre, inputs, taps) * (fed < outputs)
    weight = weight.view(inputs, count, *[1] * (grad.ndim - dim - 1))
    shares = torch.ops.aten._unsafe_index(grad, [None] * dim + [fed.clamp(max=outputs - 1)])
    return torch.where(weight != 0, shares * weight, 0).sum(dim + 1)


def _weight(me: Tensor, place: Tensor, inputs: int, taps: int) -> Tensor:
    """Of input `me` in the blend at `place`. A tap beyond the edge falls on the edge."""
    if taps == 2:
        return (1 - (place.clamp(0, inputs - 1) - me).abs()).clamp(min=0)
    total = torch.zeros_like(place)
    for offset in (-1, 0, 1, 2):
        tap = place.floor() + offset
        d = (place - tap).abs()
        weight = ((CUBIC + 2) * d - (CUBIC + 3)) * d * d + 1 if offset in (0, 1) else CUBIC * (d - 1) * (d - 2) ** 2
        total = total + torch.where(tap.clamp(0, inputs - 1) == me, weight, 0)
    return total
