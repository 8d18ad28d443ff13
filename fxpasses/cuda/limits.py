"""What a plan needs to know of a device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

COPY_EFFICIENCY = 0.9  # of the memory's nominal rate


@dataclass(frozen=True)
class Limits:
    architecture: int  # 90 for sm_90
    processors: int
    threads: int  # resident on one processor
    shared: int  # bytes on one processor; each block takes 1 KB more than it asks for
    l2: int
    bandwidth: float  # bytes a microsecond that a copy reaches
    registers: int = 65536

    @property
    def cluster(self) -> int:
        """The most blocks in a cluster. Above 8 is optional: the data-centre cards have it."""
        if self.architecture < 90:
            return 1
        return 16 if self.architecture // 10 in (9, 10) and self.processors >= 100 else min(8, self.processors)


def limits_of(index: int | None) -> Limits:
    card = torch.cuda.get_device_properties(index)
    return Limits(
        architecture=10 * card.major + card.minor,
        processors=card.multi_processor_count,
        threads=card.max_threads_per_multi_processor,
        shared=card.shared_memory_per_multiprocessor,
        l2=card.L2_cache_size,
        bandwidth=COPY_EFFICIENCY * 2 * card.memory_clock_rate / 1e3 * card.memory_bus_width / 8,
    )


H100 = Limits(90, processors=132, threads=2048, shared=228 << 10, l2=50 << 20, bandwidth=3.0e6)
A100 = Limits(80, processors=108, threads=2048, shared=164 << 10, l2=40 << 20, bandwidth=1.75e6)
