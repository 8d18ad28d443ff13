"""Measure many plans for many regions, to fit the planner's cost model (fit_costs.py).

    python scripts/tune.py list plans.xz [--seeds 1 2] [--only REGEX]    # compiles; needs no GPU
    python scripts/tune.py time plans.xz times.xz

A time is that of one launch in a CUDA graph whose launches rotate through enough memory to overflow L2.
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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import blocks
import layers
import sweep
import torch
import workloads
from torch.utils._pytree import tree_leaves

from fxpasses.cuda import nvrtc
from fxpasses.cuda.demand import Demand, demand_of
from fxpasses.cuda.emitter import emit
from fxpasses.cuda.estimator import estimates
from fxpasses.cuda.gpu import gpu
from fxpasses.cuda.layout import layouts
from fxpasses.cuda.limits import H100
from fxpasses.cuda.plan import Plan
from fxpasses.cuda.planner import candidates
from fxpasses.cuda.sizes import Facts
from fxpasses.cuda.source import Source, assemble, full_text
from fxpasses.fusion import Kernel, Schedule
from fxpasses.fusion.ir import Region, span_of, val
from fxpasses.options import Options
from fxpasses.pipeline.compiler import Compiler

POOL_BYTES, ROTATE_BYTES = 12 << 30, 300e6


@dataclass
class Trial:
    region: str
    demand: Demand
    plan: Plan
    source: Source  # each parameter is (bytes, pool)
    cubin: bytes = b""
    measured: dict[str, float] = field(default_factory=dict)


class Collector:
    """A target that only allocates. Meta tensors are traced more like CUDA ones than CPU tensors are."""

    device_type = "meta"

    def __init__(self) -> None:
        self.regions: list[Region] = []

    def launchers(self, schedule: Schedule) -> list[Any]:
        self.regions += schedule.regions
        return [lambda *_, kernel=kernel: [untouched(val(x)) for x in kernel.outputs] for kernel in schedule.kernels]


def untouched(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def regions_of(workload: workloads.Workload) -> list[Region]:
    torch.compiler.reset()
    with torch.device("meta"):
        inputs = [x.requires_grad_(i < workload.differentiable) for i, x in enumerate(workload.make_inputs())]
    target = Collector()
    output = tree_leaves(torch.compile(workload.fn, backend=Compiler(Options(), target), dynamic=False)(*inputs))[0]
    if output.requires_grad:
        torch.autograd.grad(output, inputs[: workload.differentiable], torch.empty_like(output))
    return target.regions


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
        for number, region in enumerate(regions_of(workload) if re.search(args.only, workload.name) else []):
            demands = {layout: demand_of(region, layout, Facts()) for layout in layouts(region)}
            if seen.issuperset(demands.values()):
                continue
            seen.update(demands.values())
            options = []
            for layout, demand in demands.items():
                plans = list(candidates(demand, H100))
                options += [
                    (us, layout, demand, p) for us, p in zip(estimates(demand, plans, H100), plans, strict=True)
                ]
            options.sort(key=lambda option: option[0])
            fair = [o for o in options if o[0] < 2 * options[0][0] and (o[2], o[3]) not in timed]
            # The best of each kind comes first, so that a model that misjudges one kind still gets to see it.
            ranks: Counter[Any] = Counter()
            fair.sort(key=lambda option: option[0] * 1.03 ** rank(ranks, option[2], option[3]))
            others = fair[args.best :]
            picked = fair[: args.best] + rng.sample(others, min(args.others, len(others)))
            for _, layout, demand, plan in picked:
                source = assemble(Kernel((region,)), [emit(region, layout, demand, plan, Facts())])
                cubin = nvrtc.cubin(full_text(source), H100.architecture)
                yield Trial(f"{workload.name}#{number}", demand, plan, detached(source, region), cubin)


def rank(ranks: Counter[Any], demand: Demand, plan: Plan) -> int:
    kind = demand, plan.team, plan.in_registers, plan.vector, plan.threads.bit_length(), plan.width.bit_length()
    ranks[kind] += 1
    return ranks[kind]


def detached(source: Source, region: Region) -> Source:
    written = {store.access.tensor for store in region.stores}
    parameters = [
        (span_of(x).hint * val(x).dtype.itemsize, "out" if x in written else val(x).dtype.is_floating_point)
        for x in source.parameters
    ]
    return Source(**vars(source) | {"parameters": tuple(parameters), "blocks": source.blocks.hint})


def time_trials(trials: list[Trial], seconds: float) -> None:
    deadline, device = time.monotonic() + seconds, gpu(torch.device("cuda", 0))
    torch.cuda.set_stream(torch.cuda.Stream())
    pools = {True: torch.empty(POOL_BYTES // 2, dtype=torch.half, device="cuda").uniform_(0.5, 2)}
    pools |= {False: torch.zeros_like(pools[True]), "out": pools[True].clone()}
    for trial in itertools.takewhile(lambda _: time.monotonic() < deadline, trials):
        device.add(trial.source, trial.cubin)
        kernel, trial.cubin = device.kernels[trial.source.code], b""
        trial.measured = {"registers": kernel.num_regs, "local": kernel.local_size_bytes}
        trial.measured["us"] = launch_us(trial.source, device.starter(trial.source), pools)


def launch_us(source: Any, start: Any, pools: dict[Any, torch.Tensor]) -> float:
    parameters = source.parameters
    launches = max(2, min(24, int(ROTATE_BYTES / sum(size for size, _ in parameters)) + 1))
    free, graph = {name: pool.data_ptr() for name, pool in pools.items()}, torch.cuda.CUDAGraph()

    def launch() -> None:
        pointers = []
        for size, pool in parameters:
            pointers.append(free[pool])
            free[pool] += -(-size // 512) * 512
        start(source.blocks, struct.pack(f"{len(pointers)}q", *pointers))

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
