"""Time freshly drawn shapes, layouts, dtypes and activations, by the method of measure.py.

    python scripts/sweep.py eager inductor fxpasses --seed 7 [--count 32] [--jobs 16] [--json FILE]

The largest input is log-uniform between 100 KB and 1 GB. Extents are round, odd or prime; ranks go from 2 to 5.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from dataclasses import replace

import measure
import torch
import torch.nn.functional as F
import workloads as fixed
from torch import Tensor
from workloads import BF16, FLOAT, HALF, Shape, Workload, label, rand

SMALLEST, LARGEST = 1e5, 1e9
ACTIVATIONS = (F.relu, F.silu, F.gelu, F.hardswish, F.leaky_relu, F.mish, F.elu, torch.tanh, torch.sigmoid)


def extent(rng: random.Random, about: float) -> int:
    n = max(2, round(about))
    kind = rng.choice(["round", "round", "odd", "prime"])
    if kind == "round":
        return n if n < 8 else 8 * round(n / 8)
    n |= 1
    while kind == "prime" and any(n % d == 0 for d in range(3, math.isqrt(n) + 1, 2)):
        n += 2
    return n


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def split(rng: random.Random, numel: float, rank: int) -> Shape:
    """`rank` extents of similar magnitude whose product is about `numel`."""
    shape = []
    for left in range(rank, 0, -1):
        shape.append(extent(rng, numel ** (1 / left) * (log_uniform(rng, 0.5, 2) if left > 1 else 1)))
        numel /= shape[-1]
    return tuple(shape)


def rows(rng: random.Random, numel: float, widest: int) -> Shape:
    width = extent(rng, log_uniform(rng, 64, min(widest, numel / 8)))
    return (*split(rng, numel / width, rng.choice([1, 2])), width)


def images(rng: random.Random, numel: float, multiple: int = 1) -> Shape:
    channels = multiple * extent(rng, log_uniform(rng, 16, min(1024, numel / 256)) / multiple)
    batch, *space = split(rng, numel / channels, rng.choice([2, 3, 3, 4]))
    return (batch, channels, *space)


def laid_out(shape: Shape, dtype: torch.dtype, channels_last: bool) -> Tensor:
    x = rand(shape, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def batch_norm(rng: random.Random, numel: float, dtype: torch.dtype) -> Workload:
    shape, act, nhwc = images(rng, numel), rng.choice(ACTIVATIONS), rng.random() < 0.5
    residual = rng.random() < 0.3

    def alone(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        return act(F.batch_norm(x, mean, var, w, b, training=True))

    def added(x: Tensor, skip: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        return act(F.batch_norm(x, mean, var, w, b, training=True) + skip)

    def make() -> list[Tensor]:
        statistics = [*(rand(shape[1:2], FLOAT) for _ in range(3)), torch.rand(shape[1]) + 0.5]
        return [laid_out(shape, dtype, nhwc) for _ in range(1 + residual)] + statistics

    name = label(f"bn_{'add_' * residual}{act.__name__}", shape, nhwc)
    return Workload(name, "batch_norm", added if residual else alone, make, 3 + residual)


def norm(rng: random.Random, numel: float, dtype: torch.dtype) -> Workload:
    kind = rng.choice(["layer", "rms", "group"])
    if kind == "group":
        groups, act, nhwc = rng.choice([4, 8, 32]), rng.choice(ACTIVATIONS), rng.random() < 0.5
        shape = images(rng, numel, groups)
        return Workload(
            label(f"group_norm{groups}_{act.__name__}", shape, nhwc),
            "norm",
            lambda x, w, b: act(F.group_norm(x, groups, w, b)),
            lambda: [laid_out(shape, dtype, nhwc), rand(shape[1:2], dtype), rand(shape[1:2], dtype)],
            3,
        )
    shape = rows(rng, numel, 16384)
    if kind == "rms":
        return replace(fixed.plain("rms_norm", "norm", fixed.rms_norm, dtype, shape, shape[-1:]), differentiable=2)
    shapes = (shape, shape, shape[-1:], shape[-1:])
    return replace(fixed.plain("add_layer_norm", "norm", fixed.add_layer_norm, dtype, *shapes), differentiable=4)


def softmax(rng: random.Random, numel: float, dtype: torch.dtype) -> Workload:
    shape, op = rows(rng, numel, 131072), rng.choice([torch.softmax, torch.log_softmax, None])
    if op is None:
        count, classes = math.prod(shape[:-1]), shape[-1]
        name = label("cross_entropy", (count, classes))
        return Workload(
            name, "softmax", fixed.cross_entropy, lambda: [rand((count, classes), dtype), labels(count, classes)], 1
        )
    dim = rng.choice([-1, -1, -2])
    return replace(fixed.plain(f"{op.__name__}{dim}", "softmax", lambda x: op(x, dim), dtype, shape), differentiable=1)


def labels(count: int, classes: int) -> Tensor:
    return torch.randint(classes, (count,))


def reduce(rng: random.Random, numel: float, dtype: torch.dtype) -> Workload:
    shape = split(rng, numel, rng.choice([2, 3, 5]))
    dims = sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    op: Callable[..., Tensor] = rng.choice([torch.mean, torch.amax, torch.var_mean, torch.logsumexp])
    return fixed.plain(f"{op.__name__}_{''.join(map(str, dims))}", "reduce", lambda x: op(x, dims), dtype, shape)


def pointwise(rng: random.Random, numel: float, dtype: torch.dtype) -> Workload:
    shape, act = split(rng, numel, rng.choice([2, 3, 5])), rng.choice(ACTIVATIONS)
    name, fn, other = rng.choice(
        [
            ("gated", lambda a, b: act(a) * b, shape),
            ("bias", lambda a, b: act(a + b), shape[-1:]),
            ("transposed", lambda a, b: act(a + b.mT), (*shape[:-2], shape[-1], shape[-2])),
        ]
    )
    return replace(fixed.plain(f"{name}_{act.__name__}", "pointwise", fn, dtype, shape, other), differentiable=2)


def draw(seed: int, count: int) -> list[Workload]:
    rng = random.Random(seed)
    families = (batch_norm, norm, softmax, reduce, pointwise, batch_norm)
    drawn = []
    for index in range(count):
        dtype = rng.choice([HALF, HALF, BF16, BF16, FLOAT])
        workload = families[index % len(families)](rng, log_uniform(rng, SMALLEST, LARGEST) / dtype.itemsize, dtype)
        backward = workload.differentiable if rng.random() < 0.5 else 0
        name = f"{index}:{workload.name}{str(dtype).removeprefix('torch.')}{'+bwd' if backward else ''}"
        drawn.append(replace(workload, name=name, differentiable=backward))
    return drawn


if __name__ == "__main__":
    parser = measure.make_parser(__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=32)
    args = parser.parse_args()
    measure.report(functools.partial(draw, args.seed, args.count), args)
