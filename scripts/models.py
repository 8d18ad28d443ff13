"""Time whole mixed-precision training steps (forward and backward, no optimiser) on one GPU.

    python scripts/models.py eager inductor fxpasses --models resnet50 gpt2 [--accuracy] [--kernels 20] [--jobs 8]

Each row is a new process with empty caches, and an eager step warms cuDNN before first_s is timed.
Weights are random, so nothing is downloaded. busy_ms is the sum of kernel times in one step;
library_ms is the part spent in convolutions, matrix products and attention, which no fuser touches.
--accuracy turns dropout off and adds the distance of the logits, and of all gradients together, from
the float64 result, as a multiple of eager's. With :batch after a backend, the batch size is dynamic.
"""

from __future__ import annotations

import argparse
import copy
import functools
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import architectures
import rows as runner
import torch
from architectures import Task
from rows import Row
from tabulate import tabulate
from timing import compiled, kernels_of, wall_us
from torch import Tensor

CACHES = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "FXPASSES_CACHE_DIR", "CUDA_CACHE_PATH"]
LIBRARY = re.compile(r"gemm|cutlass|xmma|nvjet|conv(?!ert)|[wd]grad|fprop|flash|fmha|sdpa|nchwToNhwc|nhwcToNchw", re.I)


def step(task: Task, run: Callable[..., Any], autocast: bool = True) -> Tensor:
    task.model.zero_grad()
    with torch.autocast("cuda", torch.float16, enabled=autocast):
        loss = task.forward(run, task.inputs, task.labels)[0]
    loss.backward()
    return loss.detach()


def results(task: Task, run: Callable[..., Any], autocast: bool = True) -> list[Tensor]:
    """The logits and the gradients of one step, each as a float64 vector."""
    logits = []

    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        outputs = task.forward(*args)
        logits.append(outputs[1].detach().double().flatten())
        return outputs

    step(replace(task, forward=forward), run, autocast)
    gradients = [p.grad.double().flatten() for p in task.model.parameters() if p.grad is not None]
    return [logits[0], torch.cat(gradients)]


def accuracy(task: Task, run: Callable[..., Any]) -> Row:
    inputs = task.inputs.double() if task.inputs.is_floating_point() else task.inputs
    wide = replace(task, model=copy.deepcopy(task.model).double(), inputs=inputs)
    reference = results(wide, wide.model, autocast=False)
    triples = zip(results(task, run), results(task, task.model), reference, strict=True)
    errors = [round(((ours - exact).norm() / (eager - exact).norm()).item(), 3) for ours, eager, exact in triples]
    return dict(zip(("logit_error", "grad_error"), errors, strict=True))


def with_dynamic_batch(task: Task) -> Task:
    """One sample fewer, so that the size that is timed is not the one that was traced."""
    fewer = {x: x[:-1].clone() for x in (task.inputs, task.labels)}
    for x in fewer.values():
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return replace(task, inputs=fewer[task.inputs], labels=fewer[task.labels])


def prepare(args: argparse.Namespace, caches: str, job: tuple[str, str]) -> Callable[[], Row]:
    empty = tempfile.mkdtemp(dir=caches)
    os.environ.update({cache: os.path.join(empty, cache) for cache in CACHES})
    torch.manual_seed(0)
    task = architectures.build(job[0], args.batch)
    if args.accuracy:
        architectures.turn_dropout_off(task.model)
    with runner.memory_slot:
        step(task, task.model)
        torch.cuda.empty_cache()
    run = compiled(task.model, job[1].removesuffix(":batch"))
    start = time.perf_counter()
    if job[1].endswith(":batch"):
        step(with_dynamic_batch(task), run)
    loss = step(task, run).item()
    row = {"loss": round(loss, 4), "first_s": round(time.perf_counter() - start, 1)}
    return lambda: row | measure(task, run) | (accuracy(task, run) if args.accuracy else {})


def measure(task: Task, run: Callable[..., Any]) -> Row:
    torch.cuda.reset_peak_memory_stats()
    step_ms = wall_us([lambda: step(task, run)], repeats=6) / 1e3
    kernels = kernels_of(lambda: step(task, run))
    library = [us for name, us in kernels if LIBRARY.search(name) and not name.startswith(("triton", "fxp"))]
    times: dict[str, list[float]] = defaultdict(list)
    for name, us in kernels:
        times[name].append(us)
    return {
        "step_ms": round(step_ms, 2),
        "busy_ms": round(sum(us for _, us in kernels) / 1e3, 2),
        "library_ms": round(sum(library) / 1e3, 2),
        "kernels": len(kernels),
        "peak_mb": torch.cuda.max_memory_allocated() >> 20,
        "by_kernel": sorted(((round(sum(us), 1), len(us), name) for name, us in times.items()), reverse=True),
    }


def brief(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "by_kernel"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="+", help="eager, or BACKEND[:MODE] of torch.compile, or BACKEND:batch")
    names = f"all, any torchvision classifier, or some of: {' '.join(architectures.ALL)}"
    parser.add_argument("--models", nargs="+", default=["resnet50", "efficientnet_b0", "gpt2"], help=names)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--accuracy", action="store_true", help="compare with float64, with dropout off")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="print each row's N costliest kernels")
    runner.add_arguments(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    models = architectures.ALL if args.models == ["all"] else args.models
    jobs = list(dict.fromkeys((model, backend) for model in models for backend in args.backends))
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        compile_row = functools.partial(prepare, args, caches)
        for (model, backend), row in runner.run_rows(compile_row, jobs, args.jobs, args.timeout, jobs_per_process=1):
            rows.append({"model": model, "backend": backend, **row})
            runner.save(rows, args.json)
            print(brief(rows[-1]), flush=True)
            if costliest := row.get("by_kernel", [])[: args.kernels]:
                print(tabulate([(us, calls, name[:90]) for us, calls, name in costliest], ["us", "calls", "kernel"]))
    print("\n" + tabulate(map(brief, rows), "keys"))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    raise SystemExit(any("failed" in row for row in rows))


if __name__ == "__main__":
    main()
