"""Orders a graph's roots and ATen calls, and merges neighbouring roots into regions.

Units keep a place in one sequence. Two merge only if one can move to the other's place without passing something
that it needs or that needs it, so no cycle can form and nothing has to be searched for.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor
from torch.fx import GraphModule, Node

from fxpasses.fusion.bundles import bundle
from fxpasses.fusion.crossing import uncrossed
from fxpasses.fusion.groups import Group, member_for, merge
from fxpasses.fusion.lowering import Kind, Lowering, Memo, Seeds
from fxpasses.fusion.regions import build_region
from fxpasses.fusion.roles import Roles, mutates
from fxpasses.fusion.schedule import Call, Kernel, Schedule
from fxpasses.garbage import collector_paused
from fxpasses.passes.operators import is_random

MAX_MOVE = 24  # how far a unit moves to share a read; any further keeps tensors alive for too long


@dataclass(eq=False)
class _Unit:
    work: Call | Group
    place: int
    needs: set[_Unit] = field(default_factory=set)
    needed_by: set[_Unit] = field(default_factory=set)


@collector_paused()
def partition(gm: GraphModule, device_type: str = "cuda") -> Schedule:
    """Split a functional ATen graph, which may end in copies into its inputs, into kernels and ATen calls."""
    return bundle(_Partitioner(gm, device_type).schedule())


class _Partitioner:
    def __init__(self, gm: GraphModule, device_type: str) -> None:
        self.graph, self.device_type = gm.graph, device_type
        self.memo = Memo()
        self.roles = Roles(gm.graph, device_type, self.memo)
        self.seeds = Seeds()
        self.unit_of: dict[Node, _Unit] = {}
        self.order: dict[Node, int] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.waiting: dict[Node, None] = {}
        self.last_mutation = -1

    def lowering(self) -> Lowering:
        return Lowering(self.roles.inlined, self.roles.shared, self.memo, self.seeds, self.device_type)

    def schedule(self) -> Schedule:
        roles, updates = self.roles, set(self.roles.updates)
        for node in dict.fromkeys([*self.host_arithmetic(), *self.graph.nodes]):
            if node in roles.reasons:
                self.call(node, roles.reasons[node])
            elif node in roles.roots and node not in updates:
                self.waiting[node] = None
                if not self.can_wait(node):
                    self.require(node)
        for node in [*self.waiting, *roles.updates]:
            self.require(node)
        units = sorted(set(self.unit_of.values()), key=lambda unit: unit.place)
        stored = {roles.base(node) for node in self.graph.output_node().all_input_nodes} | updates
        for node, unit in self.unit_of.items():
            if any(self.unit_of[reader] is not unit for reader in self.readers[node]):
                stored.add(node)
        steps: list[Call | Kernel] = []
        for unit in units:
            unit.needs.clear()  # or the units would form cycles, and wait for the collector
            if isinstance(unit.work, Call):
                steps.append(unit.work)
            elif any(member.node in stored for member in unit.work.members):
                steps += (Kernel((part,)) for part in uncrossed(build_region(unit.work, stored, self.lowering())))
        return Schedule(steps, roles)

    def host_arithmetic(self) -> list[Node]:
        """Dynamo computes changing floats in 0-dim CPU tensors. Done first, that comes between no two roots."""
        ready, found = {*self.graph.find_nodes(op="placeholder"), *self.roles.numbers}, []
        calls = (node for node in self.graph.nodes if node in self.roles.reasons)
        for node in takewhile(lambda node: not mutates(node), calls):
            x = node.meta.get("val")
            scalar = isinstance(x, Tensor) and x.ndim == 0 and x.device.type != self.device_type
            if scalar and ready.issuperset(node.all_input_nodes) and not is_random(node):
                ready.add(node)
                found.append(node)
        return found

    def can_wait(self, node: Node) -> bool:
        """What is computed from inputs alone, as recomputed activations are, waits for its first reader."""
        from_inputs = all(leaf.op == "placeholder" for leaf in self.roles.leaves[node])
        return from_inputs and self.roles.kinds[node] is Kind.ELEMENT and any(u.op != "output" for u in node.users)

    def call(self, node: Node, reason: str) -> None:
        if mutates(node):
            for root in list(self.waiting):
                self.require(root)
        unit = self.append(node, Call(node, reason), [self.roles.base(source) for source in node.all_input_nodes])
        if mutates(node):
            self.last_mutation = unit.place

    def require(self, node: Node) -> None:
        if node in self.unit_of:
            return
        if node in self.roles.roots:
            self.place(node)
        elif node in self.seeds.nodes.values():
            self.append(node, Call(node, "it draws the seed for dropout from torch's generator"), [])

    def append(self, node: Node, work: Call | Group, sources: list[Node]) -> _Unit:
        for source in sources:
            self.require(source)
        for source in sources:
            self.readers[source].append(node)
        self.order[node] = len(self.order)
        unit = self.unit_of[node] = _Unit(work, self.order[node])
        self.depend(unit, sources)
        return unit

    def depend(self, unit: _Unit, nodes: list[Node]) -> None:
        for need in {self.unit_of[node] for node in nodes if node in self.unit_of} - {unit}:
            unit.needs.add(need)
            need.needed_by.add(unit)

    def place(self, node: Node) -> None:
        self.waiting.pop(node, None)
        member = member_for(node, self.lowering())
        sources = list(dict.fromkeys([*(load.tensor for load in member.loads), *member.scalars]))
        unit = self.append(node, Group((member,)), sources)
        if member.in_place:
            self.depend(unit, self.readers[member.result.tensor])
        producers = sorted(unit.needs, key=lambda need: -need.place)
        siblings = [reader for source in sources for reader in self.readers[source][-4:]]
        siblings = [reader for reader in siblings if self.unit_of[reader].place >= unit.place - MAX_MOVE]
        siblings.sort(key=lambda reader: -self.order[reader])
        anchors = [need.work.members[0].node for need in producers if isinstance(need.work, Group)]
        tried = {unit}
        for anchor in anchors + siblings:
            other = self.unit_of[anchor]
            if other not in tried:
                unit = self.try_merge(*sorted((unit, other), key=lambda u: u.place)) or unit
                tried |= {unit, other}

    def try_merge(self, early: _Unit, late: _Unit) -> _Unit | None:
        if isinstance(early.work, Call) or isinstance(late.work, Call) or early.place < self.last_mutation:
            return None
        if all(need.place <= early.place for need in late.needs):
            place = early.place
        elif late.place - early.place <= MAX_MOVE and all(user.place >= late.place for user in early.needed_by):
            place = late.place
        else:
            return None
        group = merge(early.work, late.work, self.order)
        if group is None:
            return None
        for need in late.needs:
            need.needed_by.remove(late)
            need.needed_by |= {early} - {need}
        for user in late.needed_by:
            user.needs.remove(late)
            user.needs.add(early)
        early.needs |= late.needs - {early}
        early.needed_by |= late.needed_by
        self.unit_of.update((member.node, early) for member in late.work.members)
        early.work, early.place = group, place
        return early
