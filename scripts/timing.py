"""How the scripts time a call and list its kernels."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], Any]


def use_side_stream() -> None:
    """Graphs cannot be captured on the default stream."""
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())


def graph_us(calls: Sequence[Call], inspect: Callable[[Any], object] = lambda results: None) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        kept = [call() for call in calls]  # distinct outputs, or L2 would absorb the writes
    times = []
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(kept))
    inspect(kept[-1])
    return statistics.median(times)


def wall_us(calls: Sequence[Call], repeats: int = 60) -> float:
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for i in range(repeats):
            calls[i % len(calls)]()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / repeats)
    return statistics.median(times)


def kernels_of(call: Call) -> list[tuple[str, float]]:
    """The name and microseconds of everything that one call runs on the device."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [(e.name, e.device_time) for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


def compiled(fn: Any, backend: str, **settings: Any) -> Any:
    """`backend` is eager, or a torch.compile backend with at most one of :MODE, :OPTION=VALUE and :dynamic."""
    name, _, variant = backend.partition(":")
    option, _, value = variant.partition("=")
    if value:
        settings["options"] = {option: value}
    elif variant == "dynamic":
        settings["dynamic"] = True
    elif variant:
        settings["mode"] = variant
    return fn if name == "eager" else torch.compile(fn, backend=name, **settings)
