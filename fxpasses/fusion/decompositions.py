"""The composite operators that AOTAutograd expands for us. Batch norm is left to its own pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpasses._torch import RESAMPLING, get_decompositions, suggest_memory_format
from fxpasses.fusion.blending import blend_backward, heeded_scales
from fxpasses.fusion.rules.embeddings import embedding_backward

aten = torch.ops.aten

_FROM_TORCH = """
    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data _safe_softmax logsumexp
    native_layer_norm native_layer_norm_backward native_group_norm_backward _fused_rms_norm _fused_rms_norm_backward
    _weight_norm_interface linalg_vector_norm norm nansum count_nonzero
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    huber_loss huber_loss_backward binary_cross_entropy_with_logits soft_margin_loss soft_margin_loss_backward
    silu silu_backward gelu gelu_backward mish mish_backward elu elu_backward celu glu glu_backward
    hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh_backward hardshrink softshrink
    leaky_relu leaky_relu_backward _prelu_kernel _prelu_kernel_backward softplus softplus_backward
    log_sigmoid_forward log_sigmoid_backward sigmoid_backward tanh_backward threshold threshold_backward
    native_dropout_backward logit logit_backward addcmul addcdiv lerp nan_to_num isposinf isneginf
    xlogy special_xlog1py logaddexp logaddexp2 frac sinc deg2rad rad2deg heaviside
    stack select_backward slice_backward pixel_shuffle pixel_unshuffle channel_shuffle im2col
"""
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = dict(
    get_decompositions([getattr(aten, name) for name in _FROM_TORCH.split()])
)


def _decomposes(*targets: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda function: DECOMPOSITIONS.update(dict.fromkeys(targets, function))


# Traced as itself it is contiguous, where `zero_` keeps its tensor's layout.
_decomposes(aten.zero.default)(torch.zeros_like)
_decomposes(aten.embedding_dense_backward.default)(embedding_backward)


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@_decomposes(aten.native_group_norm.default)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, channels: int, pixels: int, groups: int, eps: float
) -> Any:
    """Subtracts the mean before scaling, which torch's decomposition does not, and so keeps a small deviation."""
    if x.numel() == 0:
        return NotImplemented
    grouped = _widen(x).reshape(n, groups, channels // groups, pixels)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    scale = rstd = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = rstd * _widen(weight).view(groups, -1, 1)
    y = (grouped - mean) * scale
    if bias is not None:
        y = y + _widen(bias).view(groups, -1, 1)
    statistics = torch.promote_types(x.dtype, next((p for p in (weight, bias) if p is not None), x).dtype)
    return y.reshape(x.shape).to(x.dtype), mean.view(n, groups).to(statistics), rstd.view(n, groups).to(statistics)


def _nll_loss(by_gathering: Callable[..., Any], x: Tensor, target: Tensor, weight: Tensor | None, *rest: int) -> Any:
    """torch's decomposition would round each weighted term."""
    if weight is None:
        return by_gathering(x, target, None, *rest)
    return tuple(result.to(x.dtype) for result in by_gathering(_widen(x), target, _widen(weight), *rest))


_NLL_LOSSES = [aten.nll_loss_forward.default, aten.nll_loss2d_forward.default]
DECOMPOSITIONS |= {op: partial(_nll_loss, rule) for op, rule in get_decompositions(_NLL_LOSSES).items()}


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    """A comparison with each class's number, where torch's decomposition scatters."""
    dim = min(x.ndim - 1, 1)
    counted = target != ignore_index
    grad = -(_widen(grad) / _widen(total) if reduction == 1 else _widen(grad))
    if weight is not None:
        grad = grad * _widen(weight)[torch.where(counted, target, 0).unsqueeze(0)].squeeze(0)
    classes = torch.arange(x.shape[dim], device=x.device, dtype=torch.int32).view(-1, *[1] * (x.ndim - dim - 1))
    hit = classes == torch.where(counted, target, -1).to(torch.int32).unsqueeze(dim)
    return torch.where(hit, grad.expand(target.shape).unsqueeze(dim), 0).to(x.dtype)


def _loss_backward(
    of_sum: Callable[..., Tensor], grad: Tensor, x: Tensor, y: Tensor, reduction: int, *rest: Any
) -> Any:
    """A mean divides by the count. torch multiplies by its reciprocal, which AOTAutograd may fail to trace."""
    if reduction == 1:
        grad, reduction = _widen(grad) / x.numel(), 2
    return of_sum(grad, x, y, reduction, *rest).to(torch.result_type(x, y))


for _loss in (aten.mse_loss_backward, aten.smooth_l1_loss_backward, aten.huber_loss_backward):
    DECOMPOSITIONS[_loss.default] = partial(_loss_backward, DECOMPOSITIONS[_loss.default])


@_decomposes(aten._adaptive_avg_pool2d.default)
def _adaptive_average_pool(x: Tensor, size: list[int]) -> Any:
    window = _even_window(x.shape, size)
    return aten.avg_pool2d(x, window) if window else NotImplemented


@_decomposes(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_average_pool_backward(grad: Tensor, x: Tensor) -> Any:
    window = _even_window(x.shape, grad.shape)
    return aten.avg_pool2d_backward(grad, x, window, window, [0, 0], False, True, None) if window else NotImplemented


def _even_window(larger: Any, smaller: Any) -> list[int] | None:
    pairs = list(zip(larger[-2:], smaller[-2:], strict=True))
    even = all(isinstance(a, int) and isinstance(b, int) and b and a and a % b == 0 for a, b in pairs)
    return [a // b for a, b in pairs] if even else None


def _whole_scales(larger: Any, smaller: Any, scales: Any) -> list[int] | None:
    window = _even_window(larger, smaller)
    return window if window and all(s in (None, w) for s, w in zip(scales, window, strict=True)) else None


def _resample(op: Any, by_indexing: Callable[..., Tensor], x: Tensor, size: list[int], *rest: Any) -> Any:
    """In eager's layout. With few channels on CUDA, torch traces another."""
    if not (scales := heeded_scales(x.shape[2:], size, [scale for scale in rest if not isinstance(scale, bool)])):
        return NotImplemented
    if not (x.is_floating_point() or "nearest" in op.name()):
        return NotImplemented  # eager blends bytes in fixed point, or not at all
    if op is aten.upsample_nearest2d.default and (window := _whole_scales(size, x.shape, scales)):
        n, c, h, w = x.shape
        y = x[:, :, :, None, :, None].expand(n, c, h, window[0], w, window[1]).reshape(n, c, *size)
    else:
        y = by_indexing(x, size, *rest)
    return y.clone(memory_format=suggest_memory_format(x))


_RESAMPLING = [getattr(aten, name).default for name in RESAMPLING]
DECOMPOSITIONS |= {op: partial(_resample, op, rule) for op, rule in get_decompositions(_RESAMPLING).items()}
MISTRACED = frozenset([aten.zero.default, *_RESAMPLING])  # their decompositions correct their strides


for _mode, _taps in {"linear1d": 2, "bilinear2d": 2, "trilinear3d": 2, "bicubic2d": 4}.items():
    DECOMPOSITIONS[getattr(aten, f"upsample_{_mode}_backward").default] = partial(blend_backward, _taps)


@_decomposes(aten.upsample_nearest2d_backward.default)
def _upsample_backward(
    grad: Tensor, size: list[int], original: list[int], scale_h: float | None = None, scale_w: float | None = None
) -> Any:
    window = _whole_scales(size, original, (scale_h, scale_w))
    return aten.avg_pool2d(grad, window, divisor_override=1) if window else NotImplemented


@_decomposes(aten.reflection_pad1d_backward.default, aten.reflection_pad2d_backward.default)
def _reflection_pad_backward(grad: Tensor, x: Tensor, padding: list[int]) -> Any:
    """Each element gathers from its mirror images, where ATen's kernel adds atomically."""
    if not all(isinstance(n, int) and n >= 0 for n in padding):
        return NotImplemented
    terms = [grad]
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim, size, sources, terms = -1 - back, x.shape[-1 - back], terms, []
        for source in sources:
            terms.append(source.narrow(dim, before, size))
            for start, length, place in ((0, before, 1), (before + size, after, size - 1 - after)):
                if length:
                    image = source.narrow(dim, start, length).flip(dim)
                    terms.append(aten.constant_pad_nd(image, [0, 0] * back + [place, size - place - length]))
    return sum(map(_widen, terms[1:]), _widen(terms[0]).clone()).to(x.dtype)


def _for_each(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """An optimiser's update of each tensor then fuses, and the small ones share launches."""
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    rows = ([arg[i] if isinstance(arg, list | tuple) else arg for arg in args] for i in range(count))
    return [op(*row, **kwargs) for row in rows]


_PLAIN = "add sub mul div pow lerp neg abs sign sqrt rsqrt reciprocal clamp_min clamp_max"
_EACH: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _PLAIN.split()} | {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
}
for _name, _op in _EACH.items():
    _packet = getattr(aten, f"_foreach_{_name}")
    for _overload in _packet.overloads():
        # The Tensor form of addcmul and addcdiv holds one number for each item of the lists.
        if not _overload.endswith("out") and not (_name.startswith("addc") and _overload == "Tensor"):
            DECOMPOSITIONS[getattr(_packet, _overload)] = partial(_for_each, _op)
