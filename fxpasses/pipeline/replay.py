"""Replay a compiled graph as a CUDA graph.

Results that the user sees are copied out of the recording, so no later call can overwrite them. Tensors saved for
backward are lent instead, and their recording is not replayed until autograd has let go of them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fxpasses._torch import (
    OpOverload,
    foreach_copy_,
    foreach_mul,
    pytree,
    reinterpret,
    storage_key,
    storage_use_count,
    use_count,
)
from fxpasses.errors import FxPassesError, first_line
from fxpasses.passes.aliasing import Aliasing
from fxpasses.passes.values import is_dense, size_hint
from fxpasses.pipeline.calls import Boxed
from fxpasses.rewrites.nodes import numel, tensors

aten = torch.ops.aten


MAX_RECORDINGS = 8  # each holds the memory of a whole run
MAX_KEYS = 256
SMALL_BYTES = 1 << 20  # up to which allocating a gradient costs more than copying it once more
MAX_COPIED_BYTES = 4 << 20  # for each step of a graph; copying more takes longer than launching the step
CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time
DROPOUT_ARGUMENT = {
    aten._scaled_dot_product_efficient_attention.default: 5,
    aten._scaled_dot_product_efficient_attention_backward.default: 9,
}


def why_not_replayable(gm: GraphModule) -> str | None:
    devices = set()
    for node in gm.graph.nodes:
        values = pytree.tree_leaves(node.meta.get("val"))
        devices |= {v.device for v in values if isinstance(v, Tensor) and not v.is_meta}
        if node.op == "placeholder" and not all(isinstance(v, Tensor | int | torch.SymInt | None) for v in values):
            return f"input {node.name} is neither a tensor nor an integer"
        if node.op == "call_function" and _needs_host(node, values):
            return f"{node.target} needs the host"
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return f"its tensors are on {sorted(map(str, devices))}, not on one CUDA device"
    return None


def _needs_host(node: Node, values: list[Any]) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return hasattr(op, "namespace")  # a higher-order operator, as opposed to arithmetic on sizes
    if op in DROPOUT_ARGUMENT:  # its seed is on the host in a plain run and on the device in a recorded one
        return any(node.args[DROPOUT_ARGUMENT[op] :][:1])
    if op in (aten.index_put.default, aten.index_put_.default):
        return any(
            i is not None and i.meta["val"].dtype in (torch.bool, torch.uint8) for i in pytree.tree_leaves(node.args[1])
        )
    return (
        "c10d" in op.namespace
        or "linalg" in op.name().replace("linalg_vector_norm", "")
        or not {torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe}.isdisjoint(op.tags)
        or any(free_unbacked_symbols(v) for v in values if isinstance(v, Tensor))
    )


def current_stream(device: torch.device) -> int | None:
    """None while the user is capturing a graph of their own."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device).cuda_stream


@functools.cache
def _capture_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, so recordings that may run at once are captured on different ones."""
    return torch.cuda.Stream(replaying.device, priority=-1)


def capture(program: Boxed, args: list[Any], device: torch.device) -> tuple[Callable[[], None], list[Any]]:
    """Record `program` without running it; return the function that runs it, and where its results will be."""
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(torch.cuda.current_stream(device))
    try:
        with CAPTURE_LOCK, torch.cuda.device(device), contextlib.ExitStack() as capturing:
            with torch.inference_mode(False):  # the generator's tensors, made here, are updated in any mode later
                capturing.enter_context(torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"))
            outputs = list(program(args))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        cause = first_line(failure)
        raise FxPassesError(f"CUDA graph capture failed ({cause}); turn cuda_graphs off for this model") from failure
    return graph.replay, outputs


def gathering_small_results(program: Boxed) -> Boxed:
    """For gradients. Those that share one storage are copied out of a recording with a single allocation."""

    def run(args: list[Any]) -> list[Any]:
        results = list(program(args))
        small = {i: x for i, x in enumerate(results) if isinstance(x, Tensor) and 0 < x.nbytes <= SMALL_BYTES}
        for dtype in {x.dtype for x in small.values()}:
            own = {i: x for i, x in small.items() if x.dtype == dtype and is_dense(x)}
            if len(own) > 1:
                starts = [0, *itertools.accumulate(x.numel() + -x.numel() % 16 for x in own.values())]
                flat = next(iter(own.values())).new_empty(starts[-1])
                for (i, x), start in zip(own.items(), starts, strict=False):
                    results[i] = reinterpret(flat, tuple(x.shape), x.stride(), start)
                foreach_copy_([results[i] for i in own], list(own.values()))
        return results

    return run


def _copies(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Of one dtype. Multiplying by one is the only batched operator that also allocates its results."""
    batched = len(tensors) > 1 and tensors[0].is_floating_point() and tensors[0].itemsize > 1
    return foreach_mul(tensors, 1) if batched else [tensor.clone() for tensor in tensors]


class Recording:
    """One captured run, with buffers of its own for the inputs whose addresses change."""

    def __init__(self, program: Boxed, args: list[Any], moving: list[int], visible: int, device: torch.device) -> None:
        self.moving = moving
        self.buffers = [args[i].new_empty_strided(args[i].shape, args[i].stride()) for i in moving]
        inputs = list(args)
        for index, buffer in zip(moving, self.buffers, strict=True):
            inputs[index] = buffer
        self.replay, self.outputs = capture(program, list(inputs), device)

        self.passed: list[tuple[int, int]] = []  # output, input
        self.viewed: list[tuple[int, int, Any, Any, int]] = []  # output, input, shape, strides, relative offset
        self.lent: list[Tensor] = []
        self.copied: dict[torch.dtype, list[int]] = {}  # alone in their storage
        self.shared: dict[int, dict[torch.dtype, list[Any]]] = {}  # by storage: output, shape, strides, offset
        self._sort_outputs(inputs, visible)
        self.storages = [x.untyped_storage() for x in self.lent]
        self.idle_counts: tuple[list[int], ...] = ()  # taken at the first call, when nothing else holds them

    def _sort_outputs(self, inputs: list[Any], visible: int) -> None:
        by_identity = {id(t): i for i, t in enumerate(inputs)}
        by_storage = {(storage_key(t), t.dtype): i for i, t in enumerate(inputs) if isinstance(t, Tensor)}
        sharers = Counter(storage_key(t) for t in self.outputs[:visible] if isinstance(t, Tensor))
        for index, out in enumerate(self.outputs):
            if not isinstance(out, Tensor):
                continue
            source = by_identity.get(id(out), by_storage.get((storage_key(out), out.dtype)))
            if source is not None and (index < visible or source not in self.moving):
                if out is inputs[source]:
                    self.passed.append((index, source))
                else:
                    offset = out.storage_offset() - inputs[source].storage_offset()
                    self.viewed.append((index, source, out.shape, out.stride(), offset))
                self.outputs[index] = None  # a recording keeps no input alive
            elif index >= visible:
                self.lent.append(out)
            elif sharers[storage_key(out)] == 1 and out.untyped_storage().nbytes() == out.nbytes and all(out.stride()):
                self.copied.setdefault(out.dtype, []).append(index)
            else:
                place = index, tuple(out.shape), out.stride(), out.storage_offset()
                self.shared.setdefault(storage_key(out), {}).setdefault(out.dtype, []).append(place)

    def _counts(self) -> tuple[list[int], ...]:
        """A lent tensor may be held by Python, by autograd, or through an alias that a hook made."""
        return (
            [*map(sys.getrefcount, self.lent)],
            [*map(use_count, self.lent)],
            [*map(storage_use_count, self.storages)],
        )

    def is_idle(self) -> bool:
        return self._counts() == self.idle_counts

    def __call__(self, args: list[Any]) -> list[Any]:
        self.idle_counts = self.idle_counts or self._counts()
        if self.moving:
            foreach_copy_(self.buffers, [args[i] for i in self.moving])
        self.replay()
        results = list(self.outputs)
        for group in self.copied.values():
            for index, copy in zip(group, _copies([results[i] for i in group]), strict=True):
                results[index] = copy
        for by_dtype in self.shared.values():
            storage = None
            for places in by_dtype.values():
                first = results[places[0][0]]
                storage = first.untyped_storage().clone() if storage is None else storage
                base = first.new_empty(0).set_(storage)
                for index, shape, strides, offset in places:
                    results[index] = reinterpret(base, shape, strides, offset)
        for index, source in self.passed:
            results[index] = args[source]
        for index, source, shape, strides, offset in self.viewed:
            results[index] = args[source].as_strided(shape, strides, args[source].storage_offset() + offset)
        args.clear()
        return results


class Replayer:
    """A boxed callable that runs `program` plainly when it first meets a set of addresses and shapes, then replays.

    `resident` inputs (parameters, saved tensors) are read where they lie. The first `visible` outputs reach the user.
    """

    def __init__(self, program: Boxed, gm: GraphModule, resident: Collection[int], visible: int) -> None:
        self.program, self.visible = program, visible
        values = [node.meta.get("val") for node in gm.graph.nodes]
        self.device = next(v.device for v in pytree.tree_leaves(values) if isinstance(v, Tensor) and not v.is_meta)
        self.fixed: list[int] = []
        self.moving: list[int] = []
        self.scalars: list[int] = []
        self.resizing: list[int] = []
        aliasing, inputs = Aliasing(gm.graph), gm.graph.find_nodes(op="placeholder")
        for index, node in enumerate(inputs):
            value = node.meta.get("val")
            if not isinstance(value, Tensor):
                self.scalars.append(index)
                continue
            broadcast = any(size_hint(value.size(d)) > 1 and not size_hint(value.stride(d)) for d in range(value.dim()))
            in_place = index in resident or aliasing.memory(node).writes or broadcast
            (self.fixed if in_place else self.moving).append(index)
            if free_symbols(value):
                self.resizing.append(index)
        results = [x for x in pytree.tree_leaves(gm.graph.output_node().args)[:visible] if isinstance(x, Node)]
        copied = [*(inputs[i] for i in self.moving), *(x for x in results if x.op != "placeholder")]
        self.copied_bytes = sum(numel(node) * x.itemsize for node in copied for x in tensors(node))
        self.recordings: dict[Hashable, list[Recording]] = {}
        self.seen: set[Hashable] = set()
        self.count = 0

    def __call__(self, args: list[Any]) -> Any:
        if (stream := current_stream(self.device)) is None:
            return self.program(args)
        # No two threads or streams share a recording, so its buffers need no lock and no event.
        key = (
            threading.get_ident(),
            stream,
            torch.is_inference_mode_enabled(),
            *[args[i].data_ptr() for i in self.fixed],
            *[args[i] for i in self.scalars],
            *[(args[i].shape, args[i].stride()) for i in self.resizing],
        )
        for recording in self.recordings.get(key, ()):
            if recording.is_idle():
                return recording(args)
        if key not in self.seen:  # kernels load and libraries allocate on a first run, which capture forbids
            if len(self.seen) >= MAX_KEYS:
                self.seen.clear()
            self.seen.add(key)
            return self.program(args)
        if self.count >= MAX_RECORDINGS:
            message = (
                f"fxpasses: this graph has {MAX_RECORDINGS} CUDA graph recordings; calls that fit none run without"
            )
            warnings.warn(message, stacklevel=1)
            return self.program(args)
        recording = Recording(self.program, args, self.moving, self.visible, self.device)
        self.recordings.setdefault(key, []).append(recording)
        self.count += 1
        return recording(args)
