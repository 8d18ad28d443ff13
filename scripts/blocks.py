"""What lies between the convolutions and matrix products of common networks, for tune.py."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import FLOAT, HALF, Program, Shape, Workload, batch_norm, bn_add_relu, bn_silu, label, plain, rand


def bn_relu(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, mean, var, w, b, training=True))


def stem(x: Tensor, *parameters: Tensor) -> Tensor:
    return F.max_pool2d(bn_relu(x, *parameters), 3, 2, 1)


def squeeze_excite(x: Tensor, *parameters: Tensor) -> Tensor:
    y = bn_silu(x, *parameters)
    return y * y.mean((2, 3), keepdim=True).roll(1, 1).sigmoid()  # the roll stands for the layers between


def residual_norm(branch: Tensor, stream: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(stream + F.dropout(branch, 0.1), w.shape, w, b).half()


def join_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.stack([x.transpose(1, 2) for x in (q, k, v)], 2).flatten(2).flatten(0, 1)
    return joined, joined.sum(0)


def image(fn: Program, channels: int, side: int, activations: int = 1) -> Workload:
    workload = batch_norm(fn, (64, channels, side, side), nhwc=True, activations=activations)
    return replace(workload, name=f"{workload.name}+bwd", differentiable=activations + 2)


def sequence(shape: Shape) -> Workload:
    def make() -> list[Tensor]:
        return [rand(shape, HALF), rand(shape, FLOAT), rand(shape[-1:], FLOAT), rand(shape[-1:], FLOAT)]

    return Workload(label("residual_norm", shape), "norm", residual_norm, make, 4)


BLOCKS = [
    *(image(bn_silu, *size) for size in [(32, 112), (64, 56), (144, 56), (512, 28), (40, 28), (1024, 14), (112, 14)]),
    *(image(bn_relu, *size) for size in [(128, 28), (256, 14), (512, 7), (16, 112)]),
    *(image(bn_add_relu, *size, 2) for size in [(256, 56), (512, 28), (1024, 14), (2048, 7), (24, 56)]),
    *(image(squeeze_excite, *size) for size in [(96, 56), (480, 14)]),
    image(stem, 64, 112),
    *map(sequence, [(8192, 768), (12608, 1024), (200704, 96)]),
    replace(plain("bias_gelu", "pointwise", lambda x, b: F.gelu(x + b), HALF, (200704, 384), (384,)), differentiable=2),
    plain("join_heads", "pointwise", join_heads, HALF, *[(64, 12, 197, 64)] * 3),
]
