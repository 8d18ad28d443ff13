"""Takes AOTAutograd's graphs through the passes, the rewrites and the fusing backend."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

from fxpasses import cuda, fusion
from fxpasses._torch import PlainCall, aot_compile, aot_metadata, min_cut_partition, plain_call, pytree
from fxpasses.garbage import collector_paused
from fxpasses.options import Options
from fxpasses.passes import prepare_for_fusion, stamp_origins
from fxpasses.passes.cancelling import cancel_casts
from fxpasses.passes.records import Records, records_of
from fxpasses.pipeline.aliases import view_inputs_themselves
from fxpasses.pipeline.backward import Backward
from fxpasses.pipeline.calls import Boxed, as_boxed, check_inputs, conform_inputs, in_aten, is_tangent, without_wrappers
from fxpasses.pipeline.decomposing import decompose, decompositions_for
from fxpasses.pipeline.replay import MAX_COPIED_BYTES, Replayer, gathering_small_results, why_not_replayable
from fxpasses.pipeline.saved import choose_saved
from fxpasses.pipeline.training import Training, is_joinable
from fxpasses.pipeline.weights import fix_weight_sizes
from fxpasses.rewrites import rewrite_for_partitioning, rewrite_for_speed
from fxpasses.rewrites.attention import lift_query_masks
from fxpasses.rewrites.nodes import on_device
from fxpasses.rewrites.recompute import recompute_activations
from fxpasses.rewrites.sharing import share_casts

Kind = Literal["forward", "backward", "inference"]
_JOINT = "fxpasses_joint"


@dataclass(frozen=True)
class CompiledGraph:
    kind: Kind
    gm: GraphModule
    records: Records  # forward and backward share those of their joint graph
    program: cuda.Program | None  # None if no tensor is on the target's device, so that `gm` runs in ATen


@dataclass
class _Joint:
    """What forward and backward keep of the graph they were cut from."""

    records: Records
    fused: bool
    forward_outputs: int
    backward: GraphModule
    forward_replays: bool = False

    def __deepcopy__(self, memo: object) -> _Joint:  # AOTAutograd copies the backward graph
        return self


class Compiler:
    """A torch.compile backend. `observer` hears of each graph as it is compiled, and none is compiled on a guess."""

    def __init__(
        self, options: Options, target: Any = cuda.GPU, observer: Callable[[CompiledGraph], None] | None = None
    ) -> None:
        self.options, self.target, self.observer = options, target, observer

    def __deepcopy__(self, memo: object) -> Compiler:
        return self

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        fix_weight_sizes(gm, example_inputs)
        lift_query_masks(gm, self.target.device_type)
        stamp_origins(gm)
        return self.compile_module(gm, example_inputs)

    @collector_paused()
    def compile_module(
        self, module: torch.nn.Module, inputs: Sequence[Any], resident: Collection[int] = ()
    ) -> Callable[..., Any]:
        """For a module with flat inputs and outputs, whose caller guards them. `resident` inputs seldom move."""
        compiled: dict[Kind, tuple[GraphModule, Boxed]] = {}
        calls: list[PlainCall | None] = []
        examples = list(inputs)

        def compile_graph(kind: Kind, gm: GraphModule, _: object) -> Boxed:
            if kind != "backward" and len(gm.graph.find_nodes(op="placeholder")) == len(examples):
                calls.append(plain_call(examples))
                view_inputs_themselves(gm)
            compiled[kind] = gm, self._compile(kind, gm, resident)
            return compiled[kind][1]

        general = aot_compile(module, inputs, self._aot_settings(compile_graph))
        examples.clear()  # AOTAutograd keeps `compile_graph`, which would keep these tensors alive
        if (call := next(iter(calls), None)) is None:
            return general
        if "inference" in compiled:
            return without_wrappers(compiled["inference"][1], call, inputs) or general
        forward, run = compiled["forward"]
        joint = forward.meta[_JOINT]
        if not (joint.fused and is_joinable(call, forward, joint.backward)):
            return general
        backward = Backward(joint.backward, functools.partial(self._compile, "backward"))
        if "backward" in compiled:  # as it is for dynamic sizes, so that its guards count
            backward.variants[backward.traced] = compiled["backward"][1]
        elif len(backward.tangents) == 1 and not self.observer:
            backward.variant(backward.traced)  # a lone gradient nearly always comes so, and NVRTC can start now
        return Training(call, forward, run, backward, general)

    def aot_options(self) -> dict[str, Any]:
        return self._aot_settings(lambda kind, gm, _: self._compile_checked(kind, gm))

    def aot_compiler(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        """For a graph that someone else's partitioner made, or none."""
        backward = any(map(is_tangent, gm.graph.find_nodes(op="placeholder")))
        if not self._is_fused(gm):
            return self._compile("backward" if backward else "inference", gm)
        gm = decompose(gm, self.target.device_type)
        return conform_inputs(self._compile("backward", gm), gm) if backward else self._compile_checked("inference", gm)

    def _aot_settings(self, compile_graph: Callable[[Kind, GraphModule, object], Boxed]) -> dict[str, Any]:
        return {
            "fw_compiler": functools.partial(compile_graph, "forward"),
            "bw_compiler": functools.partial(compile_graph, "backward"),
            "inference_compiler": functools.partial(compile_graph, "inference"),
            "partition_fn": self._partition,
            "decompositions": decompositions_for(self.target.device_type),
            "keep_inference_input_mutations": True,
        }

    def _is_fused(self, gm: GraphModule) -> bool:
        return any(on_device(node, self.target.device_type) for node in gm.graph.nodes)

    def _fusible(self, node: Node) -> bool:
        return fusion.is_fusible(node, self.target.device_type)

    def _prepare(self, gm: GraphModule) -> bool:
        """Runs everything that comes before partitioning, and says whether the graph will be fused."""
        if fused := self._is_fused(gm):
            rewrite_for_speed(gm, self.target.device_type, self._fusible)
        else:
            share_casts(gm)
        prepare_for_fusion(gm, self.options, self._fusible if fused else lambda node: True)
        if not fused:
            records_of(gm).remaining_casts.clear()  # cancelling runs again, once it is known what is saved
        return fused

    def _partition(
        self, joint: GraphModule, inputs: object, *, num_fwd_outputs: int, **settings: Any
    ) -> tuple[GraphModule, GraphModule]:
        fusible = functools.cache(self._fusible)
        if fused := self._prepare(joint):
            fusion.prepare_joint(joint, self.target.device_type)
            recompute_activations(joint, num_fwd_outputs, fusible)
        choose = functools.partial(choose_saved, fusible=fusible)
        halves = min_cut_partition(choose, joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings)
        halves[0].meta[_JOINT] = halves[1].meta[_JOINT] = _Joint(records_of(joint), fused, num_fwd_outputs, halves[1])
        return halves

    def _compile_checked(self, kind: Kind, gm: GraphModule) -> Boxed:
        """aot_function has no guards, and a kernel given another shape than it was built for would read wild."""
        run = self._compile(kind, gm)
        return check_inputs(run, gm) if kind != "backward" and self._is_fused(gm) else run

    @collector_paused()
    def _compile(self, kind: Kind, gm: GraphModule, resident: Collection[int] = ()) -> Boxed:
        joint = gm.meta.get(_JOINT)
        fused = joint.fused if joint else self._prepare(gm)
        records = joint.records if joint else records_of(gm)
        program = None
        if fused:
            rewrite_for_partitioning(gm, self.target.device_type, self._fusible)
            program = cuda.compile_graph(gm, self.target)
        else:
            cancel_casts(gm.graph, records, self.options.casts, mark_only=False)
            gm.recompile()
        if self.observer:
            self.observer(CompiledGraph(kind, gm, records, program))

        run = in_aten(gm) if program is None else program.run
        if metadata := aot_metadata():
            metadata.bw_donated_idxs = []  # we never reuse a saved tensor's memory, so retain_graph is always safe
            resident = [*resident, *metadata.static_input_indices]
        return as_boxed(_replayed(program, kind, gm, resident) if program and self.options.cuda_graphs else run)


def _replayed(program: cuda.Program, kind: Kind, gm: GraphModule, resident: Collection[int]) -> Boxed:
    run, joint = program.run, gm.meta.get(_JOINT)
    if reason := why_not_replayable(gm):
        warnings.warn(f"fxpasses: this {kind} graph runs without CUDA graphs because {reason}", stacklevel=1)
        return run
    if kind == "backward":
        if joint and not joint.forward_replays:  # the saved tensors would move
            return run
        run = gathering_small_results(run)
        resident = [i for i, node in enumerate(gm.graph.find_nodes(op="placeholder")) if not is_tangent(node)]
    outputs = pytree.tree_leaves(gm.graph.output_node().args)
    replayer = Replayer(run, gm, resident, joint.forward_outputs if joint and kind == "forward" else len(outputs))
    if replayer.copied_bytes > MAX_COPIED_BYTES * len(program.schedule.steps):
        return program.run
    if joint:
        joint.forward_replays = True
    return replayer
