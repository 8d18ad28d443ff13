"""Time programs whose batch size or sequence length changes, beside the same programs compiled for each size.

    python scripts/changing.py [--seed 0] [--timed 10] [--only REGEX] [--jobs 16] [--json FILE]

One compiled function meets 50 sizes in random order, and torch.compile makes the size dynamic by itself. `kernels` is
the most that any region then has. Some of the sizes, evenly spread, are timed by the method of measure.py.
"""

from __future__ import annotations

import argparse
import functools
import random
import re
import statistics
from collections.abc import Callable
from typing import Any

import measure
import rows as runner
import torch
import torch.nn.functional as F
import workloads as fixed
from rows import Row
from tabulate import tabulate
from timing import use_side_stream
from workloads import BF16, HALF, Workload, batch_norm, plain, with_backward

from fxpasses.options import Options
from fxpasses.pipeline.compiler import Compiler

SIZES = 50
BATCHES, LENGTHS = range(8, 129), range(128, 1025)


def tokens(fn: fixed.Program, batch: int, width: int, activations: int, weights: int, n: int) -> Workload:
    shapes = [(batch, n, width)] * activations + [(width,)] * weights
    return with_backward(plain("", "", fn, BF16, *shapes), len(shapes))


PROGRAMS: dict[str, tuple[range, Callable[[int], Workload]]] = {
    "bn_silu[Nx64x56x56]": (BATCHES, lambda n: with_backward(batch_norm(fixed.bn_silu, (n, 64, 56, 56)), 3)),
    "bn_silu[Nx512x7x7]": (BATCHES, lambda n: with_backward(batch_norm(fixed.bn_silu, (n, 512, 7, 7)), 3)),
    "bn_silu[Nx240x28x28,nhwc]": (
        BATCHES,
        lambda n: with_backward(batch_norm(fixed.bn_silu, (n, 240, 28, 28), HALF, True), 3),
    ),
    "bn_add_relu[Nx1024x14x14,nhwc]": (
        BATCHES,
        lambda n: with_backward(batch_norm(fixed.bn_add_relu, (n, 1024, 14, 14), HALF, True, 2), 4),
    ),
    "group_norm_silu[Nx320x32x32]": (BATCHES, lambda n: with_backward(fixed.group_norm((n, 320, 32, 32)), 3)),
    "bn_silu[32x256xN]": (LENGTHS, lambda n: with_backward(batch_norm(fixed.bn_silu, (32, 256, n)), 3)),
    "add_layer_norm[16xNx768]": (LENGTHS, functools.partial(tokens, fixed.add_layer_norm, 16, 768, 2, 2)),
    "rms_norm[4xNx4096]": (LENGTHS, functools.partial(tokens, fixed.rms_norm, 4, 4096, 1, 1)),
    "bias_gelu[8xNx3072]": (LENGTHS, functools.partial(tokens, lambda x, b: F.gelu(x + b), 8, 3072, 1, 1)),
    "mean_pool[32xNx768]": (LENGTHS, functools.partial(tokens, lambda x: x.tanh().mean(1), 32, 768, 1, 0)),
    "masked_softmax[48xNxN]": (LENGTHS, lambda n: with_backward(fixed.attention_scores(48, n), 1)),
    "cross_entropy[Nx50257]": (LENGTHS, lambda n: with_backward(fixed.loss(n, 50257), 1)),
    "rope[4x32xNx128]": (
        LENGTHS,
        lambda n: with_backward(plain("", "", fixed.rope, BF16, (4, 32, n, 128), *[(n, 128)] * 2), 1),
    ),
}


def sizes_of(args: argparse.Namespace, name: str) -> tuple[list[int], list[int]]:
    """All of them in the order that they arrive, and those to time."""
    sizes = random.Random(args.seed).sample(PROGRAMS[name][0], SIZES)
    return sizes, [sorted(sizes)[(2 * i + 1) * SIZES // (2 * args.timed)] for i in range(args.timed)]


def prepare(args: argparse.Namespace, job: tuple[str, int | None]) -> Callable[[], Row]:
    """A job without a size is the function that meets them all."""
    name, only = job
    sizes, timed = ([only], [only]) if only else sizes_of(args, name)
    at, graphs = PROGRAMS[name][1], list[Any]()
    use_side_stream()
    backend = Compiler(Options(), observer=graphs.append)
    fn = torch.compile(measure.private_copy(at(sizes[0]).fn), backend=backend, fullgraph=True)
    for workload in map(at, sizes):
        inputs, upstream = measure.draw(workload)
        measure.Step(fn, inputs, workload.differentiable, upstream)()
    del inputs, upstream
    torch.cuda.empty_cache()
    launchers = [launcher for graph in graphs for launcher in graph.program.launchers]
    kernels = max(len({source.code for source, _ in launcher.compiled.values()}) for launcher in launchers)

    def time() -> Row:
        rows = {n: measure.measure(at(n), fn, wall=False) for n in timed}
        failed = next((row for row in rows.values() if "failed" in row), None)
        return failed or {"kernels": kernels, "gpu_us": {n: row["gpu_us"] for n, row in rows.items()}}

    return time


def compare(name: str, done: dict[tuple[str, int | None], Row]) -> Row:
    own = {job[1]: row for job, row in done.items() if job[0] == name}
    if failure := next((row["failed"] for row in own.values() if "failed" in row), None):
        return {"program": name, "failed": failure}
    ratios = {n: us / own[n]["gpu_us"][n] for n, us in own[None]["gpu_us"].items()}
    worst = max(ratios, key=ratios.__getitem__)
    figures = {"time over static": statistics.geometric_mean(ratios.values()), "worst": ratios[worst], "at": worst}
    return {"program": name, "kernels": own[None]["kernels"], **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes")
    parser.add_argument("--timed", type=int, default=10, choices=range(1, SIZES + 1), metavar="N", help="sizes to time")
    parser.add_argument("--only", default="", help="regex on the program's name")
    runner.add_arguments(parser)
    args = parser.parse_args()
    names = [name for name in PROGRAMS if re.search(args.only, name)]
    if not names:
        raise SystemExit(f"no program matches {args.only!r}")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    jobs = [*((name, None) for name in names), *((name, n) for name in names for n in sizes_of(args, name)[1])]
    done = {}
    for job, row in runner.run_rows(functools.partial(prepare, args), jobs, args.jobs, args.timeout):
        done[job] = {"program": job[0], "static": job[1] is not None, **row}
        runner.save(list(done.values()), args.json)
    rows = [compare(name, done) for name in names]
    print(tabulate(rows, "keys", floatfmt=".2f"))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    raise SystemExit(any("failed" in row for row in rows))


if __name__ == "__main__":
    main()
