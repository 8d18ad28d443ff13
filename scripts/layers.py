"""Time the layers, losses and updates of real models, by the method of measure.py.

python scripts/layers.py inductor fxpasses [--only REGEX] [--jobs 16] [--json FILE]
"""

from __future__ import annotations

from collections.abc import Callable

import blocks
import measure
import torch
import torch.nn.functional as F
import workloads
from sweep import laid_out
from torch import Tensor
from workloads import BF16, FLOAT, HALF, Program, Shape, Workload, label, rand

Operand = Shape | Callable[[], Tensor]
LAYERS: list[Workload] = []


def layer(
    family: str, gradients: int, *operands: Operand, dtype: torch.dtype = HALF, among: list[Workload] = LAYERS
) -> Callable[[Program], Program]:
    """The first `gradients` operands get one. A shape stands for a contiguous tensor of `dtype`."""

    def make() -> list[Tensor]:
        return [x() if callable(x) else rand(x, dtype) for x in operands]

    def register(fn: Program) -> Program:
        with torch.device("meta"):
            x = make()[0]
        name = label(fn.__name__, x.shape, not x.is_contiguous()) + "+bwd" * bool(gradients)
        among.append(Workload(name, family, fn, make, gradients))
        return fn

    return register


def nhwc(*shape: int) -> Operand:
    return lambda: laid_out(shape, HALF, channels_last=True)


def floats(*shape: int) -> Operand:
    return lambda: torch.rand(shape) + 0.5


def integers(end: int, *shape: int, dtype: torch.dtype = torch.int64) -> Operand:
    return lambda: torch.randint(end, shape).to(dtype)


def state(channels: int) -> list[Operand]:
    """A batch norm's weight, bias and running statistics."""
    return [floats(channels)] * 4


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, FLOAT))


def norm(x: Tensor, w: Tensor, b: Tensor, mean: Tensor | None = None, var: Tensor | None = None) -> Tensor:
    return F.batch_norm(x, mean, var, w, b, training=True)


layer("batch_norm", 3, nhwc(48, 64, 112, 112), *state(64))(blocks.stem)
layer("batch_norm", 3, nhwc(96, 480, 14, 14), *state(480))(blocks.squeeze_excite)
layer("batch_norm", 3, nhwc(4, 32, 48, 96, 96), *state(32))(blocks.bn_relu)
layer("batch_norm", 3, nhwc(32, 256, 1500), *state(256))(blocks.bn_relu)
layer("batch_norm", 3, (32, 64, 4096), *state(64))(blocks.bn_relu)
layer("batch_norm", 4, (64, 512, 28, 28), (64, 512, 28, 28), *state(512))(workloads.bn_add_relu)
layer("batch_norm", 4, nhwc(96, 1024, 14, 14), nhwc(96, 1024, 14, 14), *state(1024))(workloads.bn_add_relu)


@layer("batch_norm", 3, (32, 1000, 512), *state(512), dtype=BF16)
def bn_of_sequence(x: Tensor, *parameters: Tensor) -> Tensor:
    return F.silu(norm(x.mT, *parameters)).mT


@layer("batch_norm", 6, nhwc(64, 512, 28, 28), nhwc(64, 512, 28, 28), *state(512))
def two_bn_added(x: Tensor, skip: Tensor, *parameters: Tensor) -> Tensor:
    return F.relu(norm(x, *parameters[:2]) + norm(skip, *parameters[2:]))


@layer("batch_norm", 4, nhwc(64, 224, 28, 28), nhwc(64, 32, 28, 28), *state(256))
@layer("batch_norm", 4, (64, 224, 28, 28), (64, 32, 28, 28), *state(256))
def cat_bn_relu(old: Tensor, new: Tensor, *parameters: Tensor) -> Tensor:
    return F.relu(norm(torch.cat([old, new], 1), *parameters))


@layer("batch_norm", 2, nhwc(128, 128, 28, 28), (128,), *state(128))
def bn_prelu(x: Tensor, slope: Tensor, *parameters: Tensor) -> Tensor:
    return F.prelu(norm(x, *parameters), slope)


@layer("batch_norm", 3, (4, 256, 200, 304), *state(256))
def frozen_bn_relu(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, mean, var, w, b))


@layer("batch_norm", 3, (32, 1024, 1024), *state(1024))
def bn_max_of_points(x: Tensor, *parameters: Tensor) -> Tensor:
    return norm(x, *parameters).max(2).values


@layer("norm", 3, (8, 64, 256, 256), (64,), (64,))
@layer("norm", 3, nhwc(2, 32, 96, 96, 96), (32,), (32,))
def instance_norm_leaky(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.leaky_relu(F.instance_norm(x, weight=w, bias=b))


@layer("norm", 3, (64, 192, 28, 28), (192, 1, 1), (192, 1, 1))
def channels_first_layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    return w * centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6) + b


@layer("norm", 3, (64, 28, 28, 768), (768,), (768,), dtype=BF16)
def global_response_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    x = F.gelu(x)
    length = x.norm(dim=(1, 2), keepdim=True)
    return gamma * (x * (length / (length.mean(-1, keepdim=True) + 1e-6))) + beta + x


@layer("norm", 3, (32, 1024, 1152), (32, 1, 1152), (32, 1, 1152), dtype=BF16)
def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


@layer("norm", 2, (4, 2048, 32, 128), (128,), (2048, 128), (2048, 128), dtype=BF16)
def head_norm_rope(q: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return workloads.rope(workloads.rms_norm(q, w).transpose(1, 2), cos, sin)


@layer("norm", 5, nhwc(16, 256, 64, 64), (256,), (256,), (16, 256, 1, 1), (16, 256, 1, 1))
def modulated_group_norm(x: Tensor, w: Tensor, b: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, w, b) * (1 + scale) + shift)


@layer("norm", 2, (65536, 384), (65536, 384))
def cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    return F.cosine_similarity(a, b)


@layer("norm", 4, (30522, 768), (512, 768), (768,), (768,), integers(30522, 32, 512))
def embedding_layer_norm(table: Tensor, places: Tensor, w: Tensor, b: Tensor, tokens: Tensor) -> Tensor:
    return F.layer_norm(F.embedding(tokens, table) + places, w.shape, w, b)


@layer("norm", 3, (300, 256), (256,), (256,))
def small_layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x, w.shape, w, b)


@layer("softmax", 1, (16, 21, 256, 256), integers(21, 16, 256, 256))
@layer("softmax", 1, nhwc(16, 19, 256, 256), integers(19, 16, 256, 256))
def pixel_cross_entropy(x: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(wide(x), target, ignore_index=0, reduction="sum")


@layer("softmax", 1, (8, 513, 32000), integers(32000, 8, 513), dtype=BF16)
def capped_shifted_loss(x: Tensor, target: Tensor) -> Tensor:
    capped = 30 * torch.tanh(wide(x) / 30)
    return F.cross_entropy(capped[:, :-1].flatten(0, 1), target[:, 1:].flatten(), label_smoothing=0.1)


@layer("softmax", 1, (2048, 32000), (2048, 32000), dtype=BF16)
def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(F.log_softmax(wide(student) / 2, -1), F.softmax(wide(teacher) / 2, -1), reduction="batchmean")


@layer("softmax", 2, (4096, 3, 49, 49), (3, 49, 49))
@layer("softmax", 2, (64, 12, 197, 197), (12, 197, 197))
def biased_softmax(x: Tensor, bias: Tensor) -> Tensor:
    return torch.softmax(x + bias, -1)


@layer("reduce", 1, (8, 49104, 80), integers(2, 8, 49104, 80, dtype=HALF))
def focal_loss(x: Tensor, target: Tensor) -> Tensor:
    x, target = wide(x), wide(target)
    right = x.sigmoid() * target + (1 - x.sigmoid()) * (1 - target)
    return (F.binary_cross_entropy_with_logits(x, target, reduction="none") * (1 - right) ** 2).sum()


@layer("reduce", 1, (8, 14, 384, 384), integers(2, 8, 14, 384, 384, dtype=HALF))
def dice_loss(x: Tensor, target: Tensor) -> Tensor:
    p, target = wide(x).softmax(1), wide(target)
    return (1 - 2 * (p * target).sum((2, 3)) / (p + target).sum((2, 3))).sum()


@layer("reduce", 1, (128, 512, 384), integers(2, 128, 512, 1, dtype=HALF))
def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return F.normalize((x * mask).sum(1) / mask.sum(1))


@layer("reduce", 0, (8192, 7168), dtype=BF16)
def quantise_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    x = wide(x).unflatten(1, (-1, 128))
    scale = x.abs().amax(-1, keepdim=True) / 448
    return scale, (x / scale).to(torch.float8_e4m3fn)


@layer("reduce", 0, (64, 151936), dtype=BF16)
@layer("reduce", 0, (16, 19, 512, 512))
def best_class(x: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(x.max(1))


@layer("reduce", 0, (8, 2048, 1, 3), (8, 1, 2048, 3), dtype=FLOAT)
def nearest_point(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(-1).amin(-1)


@layer("reduce", 2, nhwc(64, 144, 56, 56), (64, 144, 1, 1))
def channel_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


@layer("reduce", 1, (256, 2048, 7, 7))
def global_pool(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(F.relu(x), 1).flatten(1)


@layer("pointwise", 1, (8192, 2 * 5632), dtype=BF16)
def packed_geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


@layer("pointwise", 1, (8, 2048, 16, 128), (2048, 1, 64), (2048, 1, 64), dtype=BF16)
def interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


@layer("pointwise", 2, (4096, 4096), (4096, 1024))
def lstm_cell(gates: Tensor, cell: Tensor) -> Tensor:
    write, forget, new, read = gates.chunk(4, 1)
    return read.sigmoid() * (forget.sigmoid() * cell + write.sigmoid() * new.tanh()).tanh()


@layer("pointwise", 1, (8, 8, 2048, 128), dtype=BF16)
def repeat_heads(x: Tensor) -> Tensor:
    return x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2)


@layer("pointwise", 1, (64, 56, 56, 96))
def shifted_windows(x: Tensor) -> Tensor:
    return x.roll((-3, -3), (1, 2)).view(-1, 8, 7, 8, 7, 96).transpose(2, 3).reshape(-1, 49, 96)


@layer("pointwise", 1, (16, 256, 96, 96))
def pixel_shuffle(x: Tensor) -> Tensor:
    return F.leaky_relu(F.pixel_shuffle(x, 2))


@layer("pointwise", 1, (8, 256, 128, 128))
def reflection_pad(x: Tensor) -> Tensor:
    return F.pad(F.relu(x), (1, 1, 1, 1), "reflect")


@layer("pointwise", 2, (16, 128, 64, 64), (16, 64, 128, 128))
def upsample_cat(x: Tensor, skip: Tensor) -> Tensor:
    return torch.cat([F.interpolate(x, scale_factor=2), skip], 1)


@layer("pointwise", 2, nhwc(8, 256, 64, 64), nhwc(8, 256, 128, 128))
@layer("pointwise", 0, (8, 256, 64, 64), (8, 256, 128, 128))
def bilinear_add(x: Tensor, skip: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear") + skip


@layer("pointwise", 1, (32, 128, 112, 112))
def relu_max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(F.relu(x), 2)


@layer("pointwise", 1, (64, 128, 56, 56))
@layer("pointwise", 0, nhwc(64, 320, 28, 28))
def pool_mixer(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x


@layer("pointwise", 0, integers(256, 128, 224, 224, 3, dtype=torch.uint8), (3, 1, 1), floats(3, 1, 1))
def prepare_images(x: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    return ((x.permute(0, 3, 1, 2) / 255 - mean) / deviation).to(mean.dtype).contiguous()


@layer("pointwise", 0, (4096, 4096), (4096, 4096), floats(4096, 4096), floats(4096, 4096), dtype=BF16)
def adam(p: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, square = mean.lerp(wide(grad), 0.1), square.lerp(wide(grad).square(), 0.01)
    return (p - 1e-3 * mean / (square.sqrt() + 1e-8)).to(p.dtype), mean, square


def layers() -> list[Workload]:
    return LAYERS


if __name__ == "__main__":
    measure.report(layers, measure.make_parser(__doc__).parse_args())
