"""Measure many plans for many regions, to fit the planner's cost model (fit_costs.py).

    python scripts/tune.py list plans.xz [--seeds 1 2] [--only REGEX] [--dynamic]    # compiles; needs no GPU
    python scripts/tune.py time plans.xz times.xz

A time is that of one launch in a CUDA graph whose launches rotate through enough memory to overflow L2.
With --dynamic, one size of each workload is a symbol, and each plan is timed at three of its values.
"""

from __future__ import annotations

import argparse
import itertools
import lzma
import pickle
import random
import re
import struct
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import blocks
import layers
import sweep
import torch
import workloads
from torch.utils._pytree import tree_leaves

from fxpasses._torch import size_hint
from fxpasses.cuda import nvrtc
from fxpasses.cuda.demand import Demand, demand_of
from fxpasses.cuda.emitter import emit
from fxpasses.cuda.gpu import gpu
from fxpasses.cuda.layout import Layout, layouts
from fxpasses.cuda.limits import H100, Limits
from fxpasses.cuda.plan import Plan, as_run
from fxpasses.cuda.planner import candidates, ranked
from fxpasses.cuda.sizes import SAMPLED, Bucket, Facts, ceil_div, evaluate, region_symbols
from fxpasses.cuda.source import Source, assemble, full_text
from fxpasses.fusion import Kernel, Schedule
from fxpasses.fusion.index import Poly
from fxpasses.fusion.ir import Region, Value, span_of, val
from fxpasses.options import Options
from fxpasses.pipeline.compiler import Compiler

POOL_BYTES, ROTATE_BYTES = 20 << 30, 300e6

Sizes = dict[Any, int]  # of each sympy symbol
Launch = tuple[int, list[tuple[int, Any]]]  # blocks and parameters: a tensor's bytes and pool, or a number and None


@dataclass
class Trial:
    region: str
    demand: Demand
    plan: Plan
    source: Source
    launch: Launch
    cubin: bytes = b""
    measured: dict[str, float] = field(default_factory=dict)
    limits: Limits = H100  # of the card that it was timed on


class Option(NamedTuple):
    us: float
    layout: Layout
    demand: Demand
    calls: list[Demand]
    plan: Plan


class Collector:
    """A target that only allocates. Meta tensors are traced more like CUDA ones than CPU tensors are."""

    device_type = "meta"

    def __init__(self) -> None:
        self.regions: list[Region] = []

    def launchers(self, schedule: Schedule) -> list[Any]:
        self.regions += schedule.regions
        return [lambda *_, kernel=kernel: [untouched(val(x)) for x in kernel.outputs] for kernel in schedule.kernels]


@contextmanager
def differentiable_on_meta() -> Iterator[None]:
    """On meta tensors these trace without a backward, unless they are decomposed before autograd sees them."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in (torch.ops.aten.nll_loss.default, torch.ops.aten.prelu.default):
            library.impl(op, op.decompose, "AutogradMeta")
        yield


def untouched(like: torch.Tensor) -> torch.Tensor:
    shape, strides = ([size_hint(n) for n in sizes] for sizes in (like.shape, like.stride()))
    return torch.empty_strided(shape, strides, dtype=like.dtype, device="meta")


def make_dynamic(inputs: list[torch.Tensor], rng: random.Random) -> None:
    """The batch size, or less often another one that no weight has."""
    weights = {len(x) for x in inputs[1:] if x.ndim == 1 and x.is_floating_point()}
    size = rng.choice([len(inputs[0]), *(n for n in inputs[0].shape if n not in weights)])
    for x in inputs:
        torch._dynamo.maybe_mark_dynamic(x, [dim for dim, n in enumerate(x.shape) if n == size])


@differentiable_on_meta()
def regions_of(workload: workloads.Workload, dynamic: bool = False) -> list[Region]:
    torch.compiler.reset()
    with torch.device("meta"):
        inputs = [x.requires_grad_(i < workload.differentiable) for i, x in enumerate(workload.make_inputs())]
    if dynamic:
        make_dynamic(inputs, random.Random(workload.name))
    target = Collector()
    output = tree_leaves(torch.compile(workload.fn, backend=Compiler(Options(), target))(*inputs))[0]
    if output.requires_grad:
        torch.autograd.grad(output, inputs[: workload.differentiable], torch.empty_like(output))
    return [region for region in target.regions if bool(region_symbols(region)) == dynamic]


def sizes_to_time(region: Region) -> tuple[Facts, list[Sizes]]:
    """The facts of the example's bucket, and sizes spread over it."""
    symbols = region_symbols(region)
    if not symbols:
        return Facts(), [{}]
    facts = Facts({symbol: Bucket.around(symbol.hint) for symbol in symbols})
    free = {x for symbol in symbols for x in symbol.expr.free_symbols}
    each = (dict.fromkeys(free, n) for n in range(2, min(8 * max(s.hint for s in symbols), 1 << 18)))
    sizes = [n for n in each if all(Bucket.around(evaluate(Poly.of(s), n)) == facts.buckets[s] for s in symbols)]
    return facts, [sizes[i] for i in sorted({int(len(sizes) * fraction) for fraction in SAMPLED}) if sizes]


def all_workloads(seeds: list[int]) -> list[workloads.Workload]:
    return [
        *workloads.WORKLOADS,
        *blocks.BLOCKS,
        *layers.LAYERS,
        *(workload for seed in seeds for workload in sweep.draw(seed, 36)),
    ]


def list_trials(args: argparse.Namespace) -> Iterator[Trial]:
    rng, seen = random.Random(0), set()
    timed = {(trial.demand, trial.plan) for path in args.skip for trial in read(path)}
    for workload in all_workloads(args.seeds):
        regions = regions_of(workload, args.dynamic) if re.search(args.only, workload.name) else []
        for number, region in enumerate(regions):
            facts, sizes = sizes_to_time(region)
            demands = {layout: demand_of(region, layout, facts) for layout in layouts(region)}
            if not sizes or seen.issuperset(demands.values()):
                continue
            seen.update(demands.values())
            samples = [facts.at({symbol: evaluate(Poly.of(symbol), n) for symbol in facts.buckets}) for n in sizes]
            options = []
            for layout, demand in demands.items():
                calls = [demand_of(region, layout, sample) for sample in samples]
                plans = ranked(calls, list(candidates(demand, H100)), H100)
                options += [Option(us, layout, demand, calls, plan) for us, plan in plans]
            for _, layout, demand, calls, plan in pick(options, timed, args, rng):
                source = assemble(Kernel((region,)), [emit(region, layout, demand, plan, facts)])
                cubin = nvrtc.cubin(full_text(source), H100.architecture)
                bare = replace(source, parameters=(), blocks=Poly())
                for i, (call, bound) in enumerate(zip(calls, sizes, strict=True)):
                    name = f"{workload.name}#{number}{f' dynamic {i}' * args.dynamic}"
                    yield Trial(name, call, as_run(call, plan), bare, launch_at(source, region, bound), cubin)


def pick(options: list[Option], timed: set[Any], args: argparse.Namespace, rng: random.Random) -> list[Option]:
    options.sort(key=lambda option: option.us)
    fair = [o for o in options if o.us < 2 * options[0].us and (o.calls[0], as_run(o.calls[0], o.plan)) not in timed]
    # The best of each kind comes first, so that a model that misjudges one kind still gets to see it.
    ranks: Counter[Any] = Counter()
    fair.sort(key=lambda option: option.us * 1.03 ** rank(ranks, option.demand, option.plan))
    others = fair[args.best :]
    return fair[: args.best] + rng.sample(others, min(args.others, len(others)))


def rank(ranks: Counter[Any], demand: Demand, plan: Plan) -> int:
    kind = demand, plan.team, plan.in_registers, plan.vector, plan.threads.bit_length(), plan.width.bit_length()
    ranks[kind] += 1
    return ranks[kind]


def launch_at(source: Source, region: Region, sizes: Sizes) -> Launch:
    written = {store.access.tensor for store in region.stores}

    def parameter(x: Any) -> tuple[int, Any]:
        if isinstance(x, Poly):
            return evaluate(x, sizes), None
        if isinstance(x, Value):
            return 64, None  # any scalar takes the same time
        pool = "out" if x in written else val(x).dtype.is_floating_point
        return evaluate(span_of(x), sizes) * val(x).dtype.itemsize, pool

    return evaluate(source.blocks, sizes), list(map(parameter, source.parameters))


def time_trials(trials: list[Trial], seconds: float) -> None:
    deadline, device = time.monotonic() + seconds, gpu(torch.device("cuda", 0))
    torch.cuda.set_stream(torch.cuda.Stream())
    pools = {True: torch.empty(POOL_BYTES // 2, dtype=torch.half, device="cuda").uniform_(0.5, 2)}
    pools |= {False: torch.zeros_like(pools[True]), "out": pools[True].clone()}
    for trial in itertools.takewhile(lambda _: time.monotonic() < deadline, trials):
        if trial.source.code not in device.kernels:
            device.add(trial.source, trial.cubin)
        kernel, trial.cubin = device.kernels[trial.source.code], b""
        trial.limits = device.limits
        trial.measured = {"registers": kernel.num_regs, "local": kernel.local_size_bytes}
        trial.measured["us"] = launch_us(device.starter(trial.source), *trial.launch, pools)
        if trial.source.scratch_bytes:
            torch.cuda.empty_cache()  # each graph leaves a pool behind


def launch_us(start: Any, blocks: int, parameters: list[tuple[int, Any]], pools: dict[Any, torch.Tensor]) -> float:
    launches = max(2, min(24, int(ROTATE_BYTES / sum(n for n, pool in parameters if pool is not None)) + 1))
    free, graph = {name: pool.data_ptr() for name, pool in pools.items()}, torch.cuda.CUDAGraph()

    def argument(n: int, pool: Any) -> int:
        if pool is None:
            return n
        pointer, free[pool] = free[pool], free[pool] + ceil_div(n, 512) * 512
        return pointer

    def launch() -> None:
        start(blocks, struct.pack(f"{len(parameters)}q", *itertools.starmap(argument, parameters)))

    launch()
    graph.capture_begin(capture_error_mode="relaxed")
    for _ in range(launches):
        launch()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(a.elapsed_time(b) for a, b in itertools.pairwise(events[1:])) * 1e3 / launches


def read(path: Path) -> list[Trial]:
    return [Trial(**fields) for fields in pickle.loads(lzma.decompress(path.read_bytes()))]


def write(path: Path, trials: list[Trial]) -> None:
    path.write_bytes(lzma.compress(pickle.dumps([vars(trial) for trial in trials]), preset=3))
    print(f"{len(trials)} plans of {len({trial.region for trial in trials})} regions in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    listing, timing = commands.add_parser("list"), commands.add_parser("time")
    for command in (listing, timing):
        command.add_argument("plans", type=Path)
    listing.add_argument("--seeds", type=int, nargs="*", default=[], help="of sweep.py, for more workloads")
    listing.add_argument("--only", default="", help="regex on the workload's name")
    listing.add_argument("--dynamic", action="store_true", help="kernels that take a size at run time")
    listing.add_argument("--best", type=int, default=16, help="plans that the model likes best")
    listing.add_argument("--others", type=int, default=8, help="plans drawn from the rest")
    listing.add_argument("--skip", type=Path, nargs="*", default=[], help="times that need no repeat")
    timing.add_argument("times", type=Path)
    timing.add_argument("--seconds", type=float, default=3600, help="stop after so long")
    args = parser.parse_args()
    if args.command == "list":
        return write(args.plans, list(list_trials(args)))
    trials = read(args.plans)
    try:
        time_trials(trials, args.seconds)
    finally:
        write(args.times, [trial for trial in trials if "us" in trial.measured])


if __name__ == "__main__":
    main()
