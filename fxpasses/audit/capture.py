"""Takes an example through the real compiler, and keeps every graph that comes out."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxpasses._torch import backend_failure, code_being_compiled, output_roles, size_hint
from fxpasses.audit.example import Example, named_tensors
from fxpasses.audit.progress import Announce
from fxpasses.audit.targets import Planner, Runner
from fxpasses.errors import FxPassesError, GraphError, first_line
from fxpasses.options import Options
from fxpasses.passes import to_aten
from fxpasses.passes.math_modes import check_submodule_names
from fxpasses.passes.records import Site
from fxpasses.pipeline.compiler import CompiledGraph, Compiler
from fxpasses.pipeline.fused_module import FusedModule


@dataclass
class Piece:
    """The part of a model between two graph breaks, which for most models is all of it."""

    graphs: list[CompiledGraph] = field(default_factory=list)  # forward and backward, or inference
    names: dict[tuple[str, int], str] = field(default_factory=dict)  # of outputs and gradients, by `output_roles`
    outputs: Sequence[Any] = ()


class Capture(Compiler):
    """A graph module goes the way of `fuse`, and anything else the way of torch.compile."""

    def __init__(self, example: Example, options: Options, target: Planner, announce: Announce) -> None:
        super().__init__(replace(options, cuda_graphs=False), target, self._observe)  # replay changes no table
        self.example, self.announce = example, announce
        self.pieces: list[Piece] = []
        self.breaks: list[tuple[Site, str]] = []
        self._traced = torch.nn.ModuleList()
        self._root: Any = None
        self._whole = True  # nothing but the caller reads the graph's results

    def trace(self) -> None:
        """Only a graph break makes the model run, in eager, since what follows it may depend on values."""
        with self.attempt():
            self.finish(self.example.call(self.compiled()))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Puts the model back afterwards. A failure is the model's only if eager fails too."""
        try:
            with self.example.state.preserved():
                yield
        except FxPassesError:
            raise
        except Exception as error:
            if (failure := backend_failure(error)) is not None:
                raise failure from None
            with self.example.state.preserved(), self.example.blamed():
                self.example.run_eagerly()
            raise

    def compiled(self) -> Callable[..., Any]:
        self.announce("tracing")
        model = self.example.model
        if isinstance(model, GraphModule):
            return self.example.call(lambda *args: FusedModule(to_aten(model, args, inline_modes=True), args, self))
        self._root = model if inspect.isroutine(model) else lambda *args, **kwargs: model(*args, **kwargs)
        # The stance reaches the parts that the user has compiled already.
        return torch.compiler.set_stance(force_backend=self)(torch.compile(self._root, backend=self))

    def finish(self, result: Any) -> None:
        """Names the pieces' outputs by their places in the model's result."""
        if not self.pieces:
            fix = "TORCH_LOGS=graph_breaks shows why; audit a part that it can trace"
            raise GraphError(f"torch.compile captures no tensor operator of {self.example.title}; {fix}")
        if len(self._traced):
            check_submodule_names(self.options.math, self._traced)
        names = {id(tensor): name for name, tensor in reversed(named_tensors(result, "output"))}
        for piece in self.pieces:
            piece.names |= {("output", i): names[id(x)] for i, x in enumerate(piece.outputs) if id(x) in names}
            piece.outputs = ()

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        ending: Any = gm.compile_subgraph_reason
        if ending.graph_break:
            site = Site("", False, "".join(traceback.format_list(ending.user_stack)))
            self.breaks.append((site, first_line(ending.reason)))
        self._whole &= not ending.graph_break and code_being_compiled() is getattr(self._root, "__code__", None)
        self._traced.append(gm)
        return super().__call__(gm, example_inputs)

    def compile_module(
        self, module: torch.nn.Module, inputs: Sequence[Any], resident: Collection[int] = ()
    ) -> Callable[..., Any]:
        piece = Piece()
        self.pieces.append(piece)
        self.announce(f"running the passes on graph {len(self.pieces)} and planning its kernels")
        run = super().compile_module(module, inputs, resident)
        self.announce("running the compiled model" if isinstance(self.target, Runner) else "tracing")
        if not isinstance(self.target, Runner):
            run = (lambda *args: _stand_ins(piece.graphs[0].gm)) if self._whole else module.forward

        def call(*args: Any) -> Any:
            known = self.example.names
            piece.names |= {("gradient", i): known[id(x)] for i, x in enumerate(args) if id(x) in known}
            piece.outputs = run(*args)
            return piece.outputs

        return call

    def _observe(self, graph: CompiledGraph) -> None:
        self.pieces[-1].graphs.append(graph)
        if graph.kind == "forward":
            self.announce(f"planning the backward kernels of graph {len(self.pieces)}")


def _stand_ins(gm: GraphModule) -> list[Any]:
    """Results of the right kind, from which Dynamo builds the structure that the model returns."""
    results = zip(gm.graph.output_node().args[0], output_roles(gm), strict=True)  # type: ignore[arg-type]
    return [_stand_in(x.meta["val"] if isinstance(x, Node) else x) for x, role in results if role]


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return size_hint(value)
    zero = torch.zeros((), dtype=value.dtype, device=value.device, requires_grad=value.is_floating_point())
    return zero.expand(list(map(size_hint, value.shape)))
