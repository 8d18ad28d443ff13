"""Targets for the compiler that keep each kernel's source, and either only plan it or also run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpasses import cuda
from fxpasses.cuda.limits import COPY_EFFICIENCY, H100, Limits, limits_of
from fxpasses.cuda.source import Source, example_facts, generate
from fxpasses.fusion import Kernel, Schedule
from fxpasses.fusion.evaluator import Evaluator


def _card(device: torch.device) -> tuple[str, Limits]:
    if not torch.cuda.is_available():
        return "H100", H100
    return torch.cuda.get_device_name(device.index), limits_of(device.index)


class Planner:
    """Fuses tensors on any device as it would CUDA ones, and builds no kernel."""

    def __init__(self, device: torch.device) -> None:
        self.device_type = device.type
        self.card, self.limits = _card(device)
        self.sources: dict[Kernel, Source] = {}

    @property
    def peak_bandwidth(self) -> float:
        """Bytes a microsecond."""
        return self.limits.bandwidth / COPY_EFFICIENCY

    def launchers(self, schedule: Schedule) -> list[Any]:
        self.sources |= {kernel: generate(kernel, example_facts(kernel), self.limits) for kernel in schedule.kernels}
        return [None] * len(schedule.kernels)


Launch = Callable[..., Sequence[torch.Tensor]]


class Runner(Planner):
    """Runs the real kernels on a GPU, and elsewhere the regions' own arithmetic with torch operators."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.around_launch: Callable[[Kernel, Launch, tuple[Any, ...]], Sequence[torch.Tensor]] | None = None

    def launchers(self, schedule: Schedule) -> list[Any]:
        if self.device_type == "cuda":
            launchers: list[Any] = cuda.GPU.launchers(schedule)
            self.sources |= {launcher.kernel: launcher.source for launcher in launchers}
        else:
            super().launchers(schedule)
            launchers = Evaluator().launchers(schedule)
        return list(map(self._observed, schedule.kernels, launchers))

    def _observed(self, kernel: Kernel, launch: Launch) -> Launch:
        return lambda *args: self.around_launch(kernel, launch, args) if self.around_launch else launch(*args)
