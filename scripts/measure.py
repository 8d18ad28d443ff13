"""Time torch.compile backends side by side on one GPU.

    python scripts/measure.py eager inductor fuse fxpasses [--only REGEX] [--jobs 16] [--json FILE]

gpu_us    device time a call: CUDA-graph replays over enough input sets to overflow L2, median
wall_us   time a call in a plain Python loop, so host overhead shows on small inputs
floor_us  every input read once and every output written once, at this card's copy bandwidth
error     distance from the float64 result, |out - ref| / |ref|, as a multiple of eager's (taken as at least 1e-5):
          the worst over outputs, gradients and updated inputs, on a first call and after the replays
first_s   the first call, compilation included (point the caches at empty folders for a cold figure)
"""

from __future__ import annotations

import argparse
import functools
import re
import statistics
import sys
import time
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import rows as runner
import torch
from rows import Row
from tabulate import tabulate
from timing import compiled, graph_us, kernels_of, use_side_stream, wall_us
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS, Workload

ROTATE_BYTES = 200e6  # four times an H100's L2
BACKENDS = """eager, fuse (fxpasses.fuse), or a torch.compile backend, which may end in :MODE, :OPTION=VALUE,
:dynamic (every size is symbolic) or :batch (the first one is)"""
COLUMNS = ["workload", "backend", "first_s", "kernels", "wall_us", "gpu_us", "error", "floor_us", "failed"]


def nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors)


class Step:
    """One step over private copies of the inputs: the outputs, then the gradients."""

    def __init__(self, fn: Callable[..., Any], inputs: list[Tensor], differentiable: int, upstream: Tensor) -> None:
        self.fn = fn
        self.inputs = [t.clone().requires_grad_(i < differentiable) for i, t in enumerate(inputs)]
        self.leaves = self.inputs[:differentiable]
        self.upstream = upstream.clone() if differentiable else None

    def __call__(self) -> list[Tensor]:
        outs = tree_leaves(self.fn(*self.inputs))
        if self.leaves:
            outs += torch.autograd.grad(outs[0], self.leaves, self.upstream)
        return [t.detach() for t in outs]

    def first_call(self) -> list[Tensor]:
        return self() + self.inputs


def distances(results: Sequence[Tensor], reference: Sequence[Tensor]) -> Tensor:
    pairs = zip(results, reference, strict=False)  # a replay gives no inputs
    return torch.stack([(t.detach().double() - r).norm() / r.norm() for t, r in pairs])


def draw(workload: Workload) -> tuple[list[Tensor], Tensor]:
    """The inputs and the upstream gradient, the same every time."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        inputs = workload.make_inputs()
    return inputs, torch.randn_like(tree_leaves(workload.fn(*[t.clone() for t in inputs]))[0])


def private_copy(fn: Any) -> Callable[..., Any]:
    """Dynamo keeps its cache on the code object, and remembers by its name which sizes have changed."""
    code = fn.__code__.replace(co_name=f"{fn.__name__}_{uuid.uuid4().hex}")
    return types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)


def build(workload: Workload, backend: str, inputs: list[Tensor]) -> Callable[..., Any]:
    if backend == "fuse":
        import fxpasses

        graph = make_fx(workload.fn, pre_dispatch=True)(*[t.clone() for t in inputs])
        return fxpasses.fuse(graph, inputs)
    copy = private_copy(workload.fn)
    if backend.endswith(":batch"):
        for x in inputs:
            if len(x) == len(inputs[0]):
                torch._dynamo.maybe_mark_dynamic(x, 0)
        return compiled(copy, backend.removesuffix(":batch"), fullgraph=True)
    return compiled(copy, backend, dynamic=False, fullgraph=True)


def prepare(source: Callable[[], list[Workload]], job: tuple[int, str]) -> Callable[[], Row]:
    workload, backend = source()[job[0]], job[1]
    use_side_stream()
    with runner.memory_slot:
        inputs, upstream = draw(workload)
        torch.cuda.empty_cache()
    step = Step(workload.fn, inputs, workload.differentiable, upstream)
    del inputs, upstream
    start = time.perf_counter()
    step.fn = fn = build(workload, backend, step.inputs)
    step()
    torch.cuda.synchronize()
    row = {"first_s": time.perf_counter() - start, "kernels": len(kernels_of(step))}
    return lambda: row | measure(workload, fn)


def measure(workload: Workload, fn: Callable[..., Any], wall: bool = True) -> Row:
    inputs, upstream = draw(workload)
    n = workload.differentiable
    wide = [t.double() if t.is_floating_point() else t for t in inputs]
    reference = [t.detach().double() for t in Step(workload.fn, wide, n, upstream.double()).first_call()]
    eager = Step(workload.fn, inputs, n, upstream).first_call()
    eager_error = distances(eager, reference).clamp(min=1e-5)
    moved = nbytes(eager)
    if n:  # backward reads the upstream gradient and the largest input again
        moved += nbytes([upstream]) + nbytes(inputs[:1])
    sets = max(2, min(24, int(ROTATE_BYTES / nbytes(inputs)) + 1))
    calls = [Step(fn, inputs, n, upstream) for _ in range(sets)]
    outs = calls[0].first_call()
    assert [(t.dtype, t.shape) for t in outs] == [(t.dtype, t.shape) for t in eager], "dtype or shape"
    assert outs[0].stride() == eager[0].stride(), "strides"
    errors = [distances(outs, reference)]
    row: Row = {"input_bytes": nbytes(inputs), "moved_bytes": moved} | ({"wall_us": wall_us(calls)} if wall else {})
    row["gpu_us"] = graph_us(calls, lambda results: errors.append(distances(results, reference)))
    row["error"] = torch.cat([e / eager_error[: len(e)] for e in errors]).max().item()
    if not row["error"] < 10:
        row["failed"] = "wrong result"
    return row


def summary(rows: list[Row], backends: Sequence[str]) -> Iterator[Row]:
    """Speed-ups of the last backend over each other one, by family: geometric means, and the worst row.

    'all' leaves out the latency family, whose inputs are too small to have a bandwidth floor.
    """
    by = {(r["workload"], r["backend"]): r for r in rows if "failed" not in r}
    ours = [r for r in by.values() if r["backend"] == backends[-1]]
    for family in [*dict.fromkeys(r["family"] for r in ours), "all"]:
        mine = [r for r in ours if r["family"] == family or (family == "all" and r["family"] != "latency")]
        if not mine:
            continue
        line = {"family": family, "of floor": statistics.geometric_mean(r["floor_us"] / r["gpu_us"] for r in mine)}
        for peer in backends[:-1]:
            if pairs := [(by[r["workload"], peer], r) for r in mine if (r["workload"], peer) in by]:
                line[f"gpu vs {peer}"] = statistics.geometric_mean(p["gpu_us"] / r["gpu_us"] for p, r in pairs)
                line[f"worst vs {peer}"] = min(p["gpu_us"] / r["gpu_us"] for p, r in pairs)
                line[f"wall vs {peer}"] = statistics.geometric_mean(p["wall_us"] / r["wall_us"] for p, r in pairs)
        yield line


def copy_bytes_per_us() -> float:
    use_side_stream()
    source = torch.randn(1 << 28, device="cuda")
    return 2 * nbytes([source]) / graph_us([lambda: source + 1])


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="+", help=BACKENDS)
    parser.add_argument("--only", default="", help="regex on 'family name'")
    runner.add_arguments(parser)
    return parser


def report(source: Callable[[], list[Workload]], args: argparse.Namespace) -> None:
    """`source` is called again in each worker, so it must be picklable and give the same list."""
    workloads = source()
    chosen = [i for i, w in enumerate(workloads) if re.search(args.only, f"{w.family} {w.name}")]
    if not chosen:
        raise SystemExit(f"no workload matches {args.only!r}")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    bytes_per_us = copy_bytes_per_us()
    torch.cuda.empty_cache()
    jobs = [(i, backend) for i in chosen for backend in dict.fromkeys(args.backends)]
    done: dict[tuple[int, str], Row] = {}
    for job, figures in runner.run_rows(functools.partial(prepare, source), jobs, args.jobs, args.timeout):
        workload = workloads[job[0]]
        done[job] = row = {"workload": workload.name, "family": workload.family, "backend": job[1], **figures}
        if "moved_bytes" in row:
            row["floor_us"] = row["moved_bytes"] / bytes_per_us
        print(f"\r{len(done)}/{len(jobs)}", end="", file=sys.stderr, flush=True)
        runner.save(list(done.values()), args.json)
    rows = [done[job] for job in jobs]
    print("\n" + tabulate([{k: r[k] for k in COLUMNS if k in r} for r in rows], "keys", floatfmt=".4g"))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, copy {bytes_per_us / 1e6:.2f} TB/s")
    for last, backend in enumerate(args.backends, 1):
        if backend == "fuse" or last == len(args.backends):
            print(f"\n{backend}\n" + tabulate(list(summary(rows, args.backends[:last])), "keys", floatfmt=".2f"))
    raise SystemExit(any("failed" in r for r in rows))


def fixed_workloads() -> list[Workload]:
    return WORKLOADS


if __name__ == "__main__":
    report(fixed_workloads, make_parser(__doc__).parse_args())
