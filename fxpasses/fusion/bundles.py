"""Puts small independent regions, such as weight casts and batch counters, into one launch."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import Node

from fxpasses.fusion.roles import mutates
from fxpasses.fusion.schedule import Call, Kernel, Schedule

MAX_REGION_BYTES = 16 << 20  # above this, the launch is a small part of the cost
MAX_BUNDLE_BYTES = 128 << 20  # bounds the memory that is allocated early or freed late
MAX_BUNDLE_TENSORS = 160  # a kernel's parameters must fit in 4 KB
MAX_BUNDLE_VALUES = 800  # bounds the compile time


@dataclass
class _Bundle:
    place: int
    kernels: list[Kernel] = field(default_factory=list)

    def accepts(self, kernel: Kernel) -> bool:
        regions = [k.regions[0] for k in (*self.kernels, kernel)]
        return (
            kernel.device == self.kernels[0].device
            and sum(region.bytes for region in regions) <= MAX_BUNDLE_BYTES
            and sum(len(region.tensors) + len(region.scalars) for region in regions) <= MAX_BUNDLE_TENSORS
            and sum(len(region.values) for region in regions) <= MAX_BUNDLE_VALUES
        )


def _is_small(step: Call | Kernel) -> bool:
    if isinstance(step, Call):
        return False
    (region,) = step.regions
    return not region.reduced and region.bytes <= MAX_REGION_BYTES


def bundle(schedule: Schedule) -> Schedule:
    """Small regions that depend on no step move up to each other; those that no step depends on move down."""
    steps = schedule.steps
    dependent: set[int] = set()
    needed: set[int] = set()
    writer: dict[Node, int] = {}
    readers: dict[Node, list[int]] = {}
    barriers = [at for at, step in enumerate(steps) if isinstance(step, Call) and mutates(step.node)]
    for place, step in enumerate(steps):
        written = [step.node] if isinstance(step, Call) else list(step.stores)
        needs = [writer[node] for node in schedule.reads(step) if node in writer]
        needs += [reader for node in written for reader in readers.get(node, ())]
        needed.update(needs)
        if needs or (barriers and place > barriers[0]):
            dependent.add(place)
        if barriers and place < barriers[-1]:
            needed.add(place)
        for node in schedule.reads(step):
            readers.setdefault(node, []).append(place)
        writer.update(dict.fromkeys(written, place))

    places: dict[int, Call | Kernel] = {}
    rising: _Bundle | None = None
    sinking: _Bundle | None = None
    bundles = []
    for place, step in enumerate(steps):
        if isinstance(step, Kernel) and _is_small(step) and place not in dependent:
            if rising is None or not rising.accepts(step):
                bundles.append(rising := _Bundle(place))
            rising.kernels.append(step)
        elif isinstance(step, Kernel) and _is_small(step) and place not in needed:
            if sinking is None or not sinking.accepts(step):
                bundles.append(sinking := _Bundle(place))
            sinking.kernels.append(step)
            sinking.place = place
        else:
            places[place] = step
    for each in bundles:
        places[each.place] = Kernel(tuple(kernel.regions[0] for kernel in each.kernels))
    return Schedule([places[place] for place in sorted(places)], schedule.roles)
