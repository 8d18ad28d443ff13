"""Programs that cover each kind of region, with the number of kernels that each must take."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Program:
    name: str
    fn: object
    inputs: object  # makes them on the CPU
    kernels: tuple  # forward, then backward if any input needs a gradient


def randn(*shape, dtype=HALF, grad=False, nhwc=False):
    x = (torch.randn(shape) + 0.3).to(dtype)
    return (x.contiguous(memory_format=torch.channels_last) if nhwc else x).requires_grad_(grad)


def bn_parameters(channels, grad):
    affine = [randn(channels, dtype=FLOAT, grad=grad) for _ in range(2)]
    return [*affine, randn(channels, dtype=FLOAT), torch.rand(channels) + 0.5]


def bn_silu(x, w, b, mean, var):
    return F.silu(F.batch_norm(x, mean, var, w, b, training=True))


def bn_add_relu(x, skip, w, b, mean, var):
    return F.relu(F.batch_norm(x, mean, var, w, b, training=True) + skip)


def bn_explicit_silu(x, w, b, mean, var):
    y, batch_mean, invstd = torch.native_batch_norm(x, w, b, mean, var, True, 0.1, 1e-5)
    t = y.to(torch.promote_types(y.dtype, FLOAT))
    return y, batch_mean, invstd, (t * (1 / (1 + torch.exp(-t)))).to(x.dtype)


def bn_eval(x, w, b, mean, var):
    return F.hardswish(F.batch_norm(x, mean, var, w, b))


def two_batch_norms(x, y, w, b, mean, var):
    return F.batch_norm(x, None, None, w, b, training=True) + F.batch_norm(y, mean, var, b, w, training=True)


def rms_norm(x, w):
    t = x.to(torch.promote_types(x.dtype, FLOAT))
    return w * (t * torch.rsqrt(t.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def interleaved_rope(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def packed_glu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def divergence(student, teacher):
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="sum")


def batch_norm(fn, *shape, tensors=1, grad=True, **traits):
    def inputs():
        return [*(randn(*shape, grad=grad, **traits) for _ in range(tensors)), *bn_parameters(shape[1], grad)]

    return Program(f"{fn.__name__}{list(shape)}{'nhwc' * ('nhwc' in traits)}", fn, inputs, (1, 1)[: 1 + grad])


def plain(name, fn, *shapes, kernels=(1,), **traits):
    return Program(name, fn, lambda: [randn(*shape, grad=len(kernels) > 1, **traits) for shape in shapes], kernels)


def loss(name, rows, classes, **settings):
    def inputs():
        return [randn(rows, classes, dtype=BF16, grad=True), torch.randint(classes, (rows,))]

    def fn(x, target):
        return F.cross_entropy(x.to(torch.promote_types(x.dtype, FLOAT)), target, **settings)

    return Program(name, fn, inputs, (2, 1))


def gather(name, fn, shape, indices, high):
    return Program(name, fn, lambda: [randn(*shape), torch.randint(high, indices)], (1,))


def group_norm(x, w, b):
    return F.silu(F.group_norm(x, 4, w, b))


def at_argmax(dim, x, y):
    best = x.argmax(dim, keepdim=True)
    return (x * y.gather(dim, best)).scatter(dim, best, 0.0)


# These also run under every kind of plan.
CORE = [
    batch_norm(bn_silu, 24, 8, 16, 16),
    batch_norm(bn_silu, 40, 16, 7, 7),
    batch_norm(bn_silu, 33, 11, 3, 3),
    batch_norm(bn_silu, 8, 3, 23, 23),
    batch_norm(bn_add_relu, 12, 48, 10, 10, tensors=2, nhwc=True),
    batch_norm(bn_silu, 700, 37, dtype=BF16),
    batch_norm(bn_eval, 6, 24, 7, 7, grad=False),
    batch_norm(bn_eval, 6, 27, 9, 9, grad=False, nhwc=True),
    plain("group_norm", group_norm, (3, 20, 24, 24), (20,), (20,), kernels=(1, 2)),
    plain("odd_group_norm", group_norm, (2, 12, 19, 21), (12,), (12,)),
    plain(
        "add_layer_norm",
        lambda x, skip, w, b: F.layer_norm(x + skip, x.shape[-1:], w, b),
        *[(70, 264)] * 2,
        *[(264,)] * 2,
        kernels=(1, 1),
    ),
    plain("wide_layer_norm", lambda x, w: F.layer_norm(x, (760,), w), (2, 760), (760,), kernels=(1, 1)),
    plain("wide_softmax", lambda x: x.softmax(-1), (3, 20001)),
    plain("column_softmax", lambda x: x.log_softmax(1), (3, 200, 40), kernels=(1, 1)),
    plain("odd_column_softmax", lambda x: x.softmax(1), (3, 150, 69), kernels=(1, 1)),
    plain("sum_of_odd_columns", lambda x, w: (s := x.sum(0), (s * w).sum()), (3, 5), (5,), dtype=torch.float64),
    plain("softmax_weighted_sum", lambda x, w: (x * w.softmax(0)).sum(0), (300, 16), (16,)),
    plain("softmax_weighted_rows", lambda x, w: (x * w.softmax(0)).sum(1), (12, 700), (12, 1)),
    plain("amax_scale", lambda x: x / x.abs().amax(), (300, 171), dtype=BF16),
    plain("argmax", lambda x: (*x.max(1), x.argmin(1)), (6, 4099)),
    plain("column_argmax", lambda x: x.argmax(0), (900, 24), dtype=FLOAT),
    plain("at_argmax", partial(at_argmax, 1), (5, 700), (5, 700), dtype=FLOAT),
    plain("at_column_argmax", partial(at_argmax, 0), (300, 43), (300, 43), dtype=FLOAT),
    plain("add_transposed", lambda a, b: a + b.t(), (136, 200), (200, 136)),
    plain("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2).sin(), (2, 8, 6, 16), kernels=(1, 1)),
    plain("relu_max_pool", lambda x: F.max_pool2d(x.relu(), 2), (2, 3, 8, 32), kernels=(1, 1)),
    plain("every_other_of_odd", lambda x: (x[1::2] * x[:-1:2]).softmax(0), (513,)),
    plain("odd_transposed", lambda a, b: a * b.transpose(1, 2), (3, 37, 51), (3, 51, 37)),
]

PROGRAMS = [
    *CORE,
    batch_norm(bn_explicit_silu, 2, 3, 8, 8, grad=False),
    batch_norm(two_batch_norms, 8, 16, 6, 6, tensors=2, nhwc=True, grad=False),
    batch_norm(bn_silu, 4, 6, 3, 4, 5),
    plain("instance_norm", F.instance_norm, (4, 6, 9, 9), kernels=(1, 1)),
    plain("rms_norm", rms_norm, (33, 512), (512,), dtype=BF16, kernels=(1, 1)),
    plain("few_long_rows", lambda x, w: F.layer_norm(x, (2056,), w), (5, 2056), (2056,), kernels=(1, 2)),
    plain("many_long_rows", rms_norm, (257, 1024), (1024,), dtype=BF16, kernels=(1, 1)),
    plain("crosswise_variance", lambda x: x.softmax(1).var(0), (37, 44), dtype=FLOAT),
    plain("odd_layer_norm", lambda x, w: F.layer_norm(x, (101,), w), (19, 101), (101,), kernels=(1, 1)),
    plain("double_softmax", lambda x: x.softmax(-1), (50, 7), dtype=torch.float64, kernels=(1, 1)),
    loss("cross_entropy", 200, 1001, ignore_index=3),
    loss("smoothed_cross_entropy", 200, 130, label_smoothing=0.1),
    plain("column_sum", lambda x: x.sum(0), (1000, 64)),
    plain("few_rows_sum", lambda x: x.sum(0), (3, 4096)),
    plain("var_mean", torch.var_mean, (50_001,)),
    plain("outer_axes", lambda x: (x.sum((0, 2)), x.amin((0, 2)), x.std((0, 2))), (5, 6, 7, 8)),
    plain("norms", lambda x: (x.norm(dim=1), x.norm(1, dim=1), x.logsumexp(1)), (9, 300), dtype=FLOAT),
    plain("prod", lambda x: (x.tanh() + 1).prod(-1), (40, 9), dtype=FLOAT),
    plain("any_all", lambda x: ((x > 2).any(1), (x > -2).all(1), (x > 0).sum(1)), (64, 33)),
    plain("single_element_rows", lambda x: (x.sum(1), x.argmax(1), x.var(1, correction=0)), (9, 1)),
    plain("bias_gelu", lambda x, b: F.gelu(x + b), (100, 96), (96,), kernels=(1, 1)),
    plain("odd_bias", lambda x, b: x + b, (100, 37), (37,)),
    plain("rope", rope, (2, 3, 10, 32), (10, 32), (10, 32), dtype=BF16, kernels=(1,)),
    plain("interleaved_rope", interleaved_rope, (3, 10, 32), (10, 16), (10, 16), dtype=BF16),
    plain("packed_glu", packed_glu, (9, 64), kernels=(1, 1)),
    plain("planes_of_pixels", lambda x: x.permute(2, 0, 1).contiguous(), (6, 16, 3)),
    plain("reversed_rows", lambda x: x.flip(1) + x, (6, 32)),
    plain("reflection_pad", lambda x: F.pad(x, (2, 1, 0, 3), "reflect"), (2, 3, 5, 16), kernels=(1, 1)),
    plain("replication_pad", lambda x: F.pad(x, (3, -1, 1, 2), "replicate"), (2, 5, 4, 9)),
    plain("unfold", lambda x: F.unfold(x, 3, padding=1, stride=2), (2, 3, 8, 8)),
    plain("max_of_rows", lambda x: x.max(1).values, (5, 40, 8), dtype=FLOAT, kernels=(1, 1)),
    plain("divergence", divergence, (200, 96), (200, 96), dtype=FLOAT, kernels=(2,)),
    plain("nearest_point", lambda a, b: (a - b).square().sum(-1).amin(-1), (40, 1, 3), (56, 3), dtype=FLOAT),
    plain("lengths", lambda a, b: (a - b).norm(dim=1), (50_000, 3), (50_000, 3)),
    plain("gates", lambda a, b: torch.mul(*(a + b).sin().chunk(2, 1)), (9, 32), (9, 32)),
    plain("slices", lambda x: x[:, 1:] - x[:, :-1], (20, 64), kernels=(1, 1)),
    plain("strided_slice", lambda x: x[1::2, ::3].exp(), (21, 64), kernels=(1, 1)),
    plain("roll", lambda x: x.roll((3, -9), (0, 1)) + x.roll(5), (9, 16), kernels=(1, 1)),
    plain("crossed_sum", lambda a, b: (a * b.t()).sum(1), (136, 300), (300, 136)),
    plain("near_zero", lambda x: ((x / 16).tanh(), (x / 16).expm1(), (x / 32).log1p()), (64, 64)),
    plain("pad", lambda x: F.pad(x.sin(), (3, 2, -1, 4), value=2.0) * 2, (9, 43)),
    plain("cat", lambda a, b: torch.cat([a.cos(), b, a], 1).relu(), (7, 5, 3), (7, 8, 3)),
    plain("uneven_reshape", lambda x, y: (x.t() * 2).reshape(10, 6) + y, (4, 15), (6,)),
    plain("flip_repeat_tril", lambda x: x.repeat(2, 1).flip(1).tril(1) + 1, (6, 16)),
    plain("max_pool", lambda x: F.max_pool2d(x, 3, 2, 1), (2, 16, 12, 11), nhwc=True, kernels=(1, 1)),
    plain("max_pool_indices", lambda x: F.max_pool2d(x, 2, ceil_mode=True, return_indices=True), (2, 3, 9, 9)),
    plain("avg_pool", lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), (2, 3, 10, 9), dtype=FLOAT, kernels=(1, 1)),
    plain("max_pool_3d", lambda x: F.max_pool3d(x.sin(), 2), (2, 3, 4, 6, 16), dtype=FLOAT, kernels=(1, 1)),
    plain("max_pool_3d_indices", lambda x: F.max_pool3d(x, 3, (1, 2, 3), 1, return_indices=True), (3, 4, 6, 7)),
    plain("local_response_norm", lambda x: F.local_response_norm(x, 5), (2, 9, 5, 7), dtype=FLOAT, kernels=(2, 2)),
    plain("upsample", lambda x: F.interpolate(x, scale_factor=2).tanh(), (2, 8, 5, 6), nhwc=True, kernels=(1, 1)),
    plain("resized_photo", lambda x: F.interpolate(x, (7, 13), mode="bilinear"), (2, 3, 5, 6), nhwc=True),
    gather("embedding", lambda table, ids: F.layer_norm(F.embedding(ids, table), (64,)), (50, 64), (4, 9), 50),
    gather("gather", lambda x, ids: (x * 2).gather(1, ids), (8, 30), (8, 21), 30),
    gather("scatter_add", lambda x, ids: x.scatter_add(1, ids, x[:, 5:] * 2), (8, 30), (8, 4), 3),
    gather("scatter_number", lambda x, ids: x.scatter(0, ids, 0.5), (30, 8), (2, 8), 30),
    gather("index", lambda x, ids: x[ids - 3, :, ids] + 1, (6, 7, 8), (5,), 6),
    plain("zeroed", lambda x: (-x.t()).zero_() + 1, (8, 6)),
    plain("overwritten_softmax", lambda x: x.log_softmax(0)[0].zero_() * 2 + x[1], (40,), dtype=FLOAT),
    plain("zero_dim", lambda a, b: a * b + 1, (), ()),
]
