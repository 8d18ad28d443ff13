"""Time programs that mostly pool, resample, gather, scatter or scan, by the method of measure.py.

python scripts/indexing.py inductor fxpasses [--only REGEX] [--jobs 15] [--json FILE]
"""

from __future__ import annotations

from functools import partial

import layers
import measure
import torch
import torch.nn.functional as F
from layers import integers, nhwc, wide
from torch import Tensor
from workloads import FLOAT, Workload

PROGRAMS: list[Workload] = []
program = partial(layers.layer, among=PROGRAMS)


@program("pooling", 1, nhwc(16, 256, 40, 40))
def pooling_pyramid(x: Tensor) -> Tensor:
    once = F.max_pool2d(x, 5, 1, 2)
    return torch.cat([x, once, F.max_pool2d(once, 5, 1, 2)], 1)


@program("pooling", 1, (4, 32, 32, 64, 64))
def halved_volume(x: Tensor) -> Tensor:
    return F.max_pool3d(F.relu(x), 2)


@program("pooling", 1, (8, 64, 16, 56, 56))
def video_stem(x: Tensor) -> Tensor:
    return F.max_pool3d(x, 3, 2, 1)


@program("pooling", 1, (64, 96, 55, 55))
def local_response_norm(x: Tensor) -> Tensor:
    return F.local_response_norm(wide(x), 5)


@program("resampling", 1, (8, 21, 64, 64))
def bilinear_logits(x: Tensor) -> Tensor:
    return F.interpolate(x, (512, 512), mode="bilinear")


@program("resampling", 1, nhwc(8, 256, 64, 64))
@program("resampling", 1, (8, 256, 64, 64))
def bilinear_doubling(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)


@program("resampling", 1, (16, 64, 200, 200))
def bilinear_shrinking(x: Tensor) -> Tensor:
    return F.interpolate(x, (75, 75), mode="bilinear")


@program("resampling", 1, (4, 64, 64, 64))
def bicubic(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=4, mode="bicubic")


@program("resampling", 1, (2, 32, 24, 32, 32))
def trilinear(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="trilinear")


@program("joining", 3, (64, 768, 14, 14), (1, 1, 768), (1, 197, 768))
def patch_tokens(x: Tensor, first: Tensor, places: Tensor) -> Tensor:
    return torch.cat([first.expand(len(x), -1, -1), x.flatten(2).mT], 1) + places


@program("joining", 1, (1_000_000, 3), dtype=FLOAT)
def fourier_features(x: Tensor) -> Tensor:
    angles = x[..., None] * 2 ** torch.arange(10, device=x.device)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)


@program("embedding", 1, (2, 768), integers(2, 32, 512), dtype=FLOAT)
@program("embedding", 1, (10_000, 301), integers(10_000, 3000))
@program("embedding", 1, (50_257, 768), integers(50_257, 8192), dtype=FLOAT)
@program("embedding", 1, (32_000, 4096), integers(32_000, 4096))
def scaled_embedding(table: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, table) * 2


@program("scattering", 1, (50_000, 128), integers(50_000, 400_000), dtype=FLOAT)
def gather_edges(nodes: Tensor, sources: Tensor) -> Tensor:
    return nodes.index_select(0, sources).relu()


@program("scattering", 1, (400_000, 64), integers(50_000, 400_000), dtype=FLOAT)
def scatter_edges(edges: Tensor, targets: Tensor) -> Tensor:
    return edges.new_zeros(50_000, 64).index_add(0, targets, edges.relu())


@program("scattering", 1, (256, 196, 768), integers(196, 256, 49, 1))
def kept_patches(x: Tensor, kept: Tensor) -> Tensor:
    return x.gather(1, kept.expand(-1, -1, x.shape[-1]))


@program("scanning", 1, (64, 64, 4096), dtype=FLOAT)
def cumulative_decay(x: Tensor) -> Tensor:
    return (-F.softplus(x)).cumsum(-1).exp()


def programs() -> list[Workload]:
    return PROGRAMS


if __name__ == "__main__":
    measure.report(programs, measure.make_parser(__doc__).parse_args())
