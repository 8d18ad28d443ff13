"""What the partitioner hands on: the steps that run a graph, in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.caching import cached_property
from fxpasses.fusion.ir import Region, Store, val
from fxpasses.fusion.roles import Roles


@dataclass(frozen=True, eq=False)
class Call:
    """An operator that stays in ATen."""

    node: Node
    reason: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch: a region, or several small independent ones."""

    regions: tuple[Region, ...]

    @cached_property
    def stores(self) -> dict[Node, Store]:
        """One for each tensor that it writes."""
        return {store.access.tensor: store for region in self.regions for store in region.stores}

    @cached_property
    def outputs(self) -> list[Node]:
        """The tensors it allocates."""
        return [tensor for tensor, store in self.stores.items() if not store.in_place]

    @cached_property
    def inputs(self) -> list[Node]:
        """The tensors it reads or updates, 0-dim CPU tensors last."""
        new = set(self.outputs)
        tensors = [tensor for region in self.regions for tensor in region.tensors if tensor not in new]
        scalars = [value.attr for region in self.regions for value in region.scalars if isinstance(value.attr, Node)]
        return list(dict.fromkeys(tensors + scalars))

    @property
    def device(self) -> torch.device:
        return val(self.regions[0].stores[0].access.tensor).device


@dataclass(frozen=True)
class Schedule:
    steps: list[Call | Kernel]
    roles: Roles

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def regions(self) -> list[Region]:
        return [region for kernel in self.kernels for region in kernel.regions]

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    @property
    def symbols(self) -> list[Any]:
        """Every kernel takes the values of these after its inputs."""
        return list(self.roles.symbols)

    def reads(self, step: Call | Kernel) -> list[Node]:
        if isinstance(step, Kernel):
            return step.inputs
        return [self.roles.base(source) for source in step.node.all_input_nodes]
