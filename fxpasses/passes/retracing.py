"""Traces a graph of torch-level calls down to ATen, keeping its signature, its parameters and its provenance."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.traceback import preserve_node_meta

from fxpasses._torch import (
    BatchNormModule,
    FakeTensor,
    FakeTensorMode,
    copy_calling_convention,
    empty_fake,
    enable_python_dispatcher,
    enter_autocast,
    exit_autocast,
    pytree,
    reparametrize_module,
    set_grad_enabled,
)
from fxpasses.errors import GraphError, first_line
from fxpasses.passes.origins import autocast_devices, call_name, stamp_origins
from fxpasses.passes.values import SYMBOLIC

aten = torch.ops.aten
EXPORT_GUARDS = "_guards_fn"  # the submodule with which an exported module checks its inputs


class _Tracer(Interpreter):
    """Runs the graph, spelling out what a trace below autograd would lose."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.differentiable = torch.is_grad_enabled()
        self.inputs = iter(inputs)

    def run_node(self, node: Node) -> Any:
        if self.differentiable and node.op == "call_function" and call_name(node.target) == "autograd_function_apply":
            raise GraphError(
                f"node {node.name!r} is an autograd.Function, whose backward a forward graph cannot hold; "
                'use torch.compile(backend="fxpasses"), or pass the graphs from AOTAutograd'
            )
        try:
            return super().run_node(node)
        except Exception as error:
            raise GraphError(
                f"cannot trace node {node.name!r} to ATen ({type(error).__name__}: {first_line(error)}); "
                "check the example inputs, or trace with torch.export"
            ) from error

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        return next(self.inputs)

    def fetch_args_kwargs_from_env(self, node: Node) -> Any:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        if call_name(node.target) in ("wrap_with_autocast", "wrap_with_set_grad_enabled"):
            # Called as a module, the body's operators would all take this node's origin and source line.
            args = tuple(partial(_interpret, x) if isinstance(x, GraphModule) else x for x in args)
        wrapped = call_name(node.target) == "wrap_with_set_grad_enabled" and not args[0]
        if node.op != "output" and (wrapped or (self.differentiable and not torch.is_grad_enabled())):
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        return args, kwargs

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == EXPORT_GUARDS:
            return None
        module = self.fetch_attr(target)
        averages = isinstance(module, BatchNormModule) and module.momentum is None and module.track_running_stats
        if not (averages and module.training):
            return super().call_module(target, args, kwargs)
        # The module reads its batch count into a Python number, which a trace cannot follow.
        running = module.running_mean, module.running_var
        batch = [statistic.clone() for statistic in running]
        x = args[0] if args else kwargs["input"]
        y = torch.nn.functional.batch_norm(x, batch[0], batch[1], module.weight, module.bias, True, 1.0, module.eps)
        count = module.num_batches_tracked.add_(1)
        for old, new in zip(running, batch, strict=True):
            old.add_((new - old) / count)
        return y


def _interpret(body: GraphModule, *inputs: Any) -> Any:
    return _Tracer(body, inputs).run(enable_io_processing=False)


def retrace(gm: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """`inputs` has a value for each placeholder. The result is specialised to their shapes, and checks them."""
    stamp_origins(gm)
    state = dict(gm.named_parameters(remove_duplicate=False)) | dict(gm.named_buffers(remove_duplicate=False))
    leaves, structure = pytree.tree_flatten((state, list(inputs)))
    mode = next((leaf.fake_mode for leaf in leaves if isinstance(leaf, FakeTensor)), None)
    mode = mode or FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    leaves = _fakes(leaves, mode)
    dynamic = [index for index, leaf in enumerate(leaves) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
    seen: dict[str, Any] = {}

    def run(*values: Any) -> list[Any]:
        current = dict(enumerate(leaves)) | dict(zip(dynamic, values, strict=True))
        parameters, arguments = pytree.tree_unflatten(current.values(), structure)
        with reparametrize_module(gm, parameters):
            results, seen["structure"] = pytree.tree_flatten(_Tracer(gm, arguments).run(enable_io_processing=False))
        seen["grad"] = torch.is_grad_enabled()
        return results

    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # it would keep fake weights
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), mode, enable_python_dispatcher(), preserve_node_meta():
            # Given no table, torch turns each detach into an alias, which lets gradients through.
            traced = make_fx(run, decomposition_table={})(*[leaves[index] for index in dynamic])
    finally:
        torch.set_autocast_cache_enabled(cached)

    graph = Graph()
    copy_calling_convention(gm.graph, graph)
    operands = _inputs(graph, gm, pytree.tree_unflatten(leaves, structure))
    placeholders = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    # The casts are explicit now, and the caller's autocast must not reach into a region that turned it off.
    has_regions = any(node.target is enter_autocast for node in gm.graph.nodes)
    guards = [graph.call_function(enter_autocast, (d, None, False, None)) for d in autocast_devices() if has_regions]
    results: Any = graph.graph_copy(traced.graph, placeholders)
    for guard in reversed(guards):
        graph.call_function(exit_autocast, (guard,))
    if seen["grad"] != torch.is_grad_enabled():
        graph.call_function(set_grad_enabled, (seen["grad"],))
    graph.output(pytree.tree_unflatten(results, seen["structure"]))

    constants = {n.target: operator.attrgetter(n.target)(traced) for n in traced.graph.find_nodes(op="get_attr")}
    for node in graph.find_nodes(op="get_attr"):
        if node not in operands and node.target in state:  # make_fx numbers its constants from zero again
            constants[f"{node.target}_retraced"] = constants[node.target]
            node.target = f"{node.target}_retraced"
    for node in reversed(graph.nodes):  # autograd leaves a detach for each result that it saves
        if node.target is aten.detach.default and not node.users:
            graph.erase_node(node)
    return GraphModule(constants | state, graph)


def _fakes(leaves: list[Any], mode: FakeTensorMode) -> list[Any]:
    """Distinct objects even for one tensor passed twice, because the tracer tells inputs apart by identity."""
    fakes: list[Any] = []
    seen: set[int] = set()
    for leaf in leaves:
        if isinstance(leaf, FakeTensor) and leaf.fake_mode is not mode:
            fake = empty_fake(mode, leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
            leaf = fake.requires_grad_(leaf.requires_grad)
        elif isinstance(leaf, torch.Tensor) and not isinstance(leaf, FakeTensor):
            leaf = mode.from_tensor(leaf, static_shapes=True)
        if isinstance(leaf, torch.Tensor) and id(leaf) in seen:
            leaf = leaf.detach().requires_grad_(leaf.requires_grad)
        seen.add(id(leaf))
        fakes.append(leaf)
    return fakes


def _inputs(graph: Graph, gm: GraphModule, values: tuple[dict[str, Any], list[Any]]) -> list[Node]:
    """Add the original placeholders, and return a node for each tensor and size in the order they were traced."""
    state, arguments = values
    placeholders = [graph.node_copy(node) for node in gm.graph.find_nodes(op="placeholder")]
    operands = []
    for name, value in state.items():
        operands.append(graph.get_attr(name))
        operands[-1].meta["val"] = value
    for placeholder, argument in zip(placeholders, arguments, strict=True):
        guarded = placeholder.meta.pop("example_value", None) is not None  # by Dynamo
        placeholder.meta["val"] = argument
        for path, leaf in pytree.tree_flatten_with_path(argument)[0]:
            node = reduce(lambda container, key: _item(graph, container, key), path, placeholder)
            if isinstance(leaf, (torch.Tensor, *SYMBOLIC)):
                operands.append(node)
            if not guarded:
                _check_input(graph, node, leaf)
    return operands


def _item(graph: Graph, container: Node, key: Any) -> Node:
    if isinstance(key, pytree.GetAttrKey):
        node = graph.call_function(getattr, (container, key.name))
    else:
        node = graph.call_function(operator.getitem, (container, key.idx if hasattr(key, "idx") else key.key))
    node.meta["val"] = key.get(container.meta["val"])
    return node


def _check_input(graph: Graph, node: Node, example: Any) -> None:
    """Sizes and Python values are constants in the trace, so other ones must fail rather than give a wrong result."""
    if isinstance(example, torch.Tensor):
        graph.call_function(aten._assert_tensor_metadata.default, (node,), {"dtype": example.dtype})
        for dim, expected in enumerate(example.shape):
            if isinstance(expected, int):
                size = graph.call_function(aten.sym_size.int, (node, dim))
                size.meta["val"] = expected
                _check_equal(graph, size, expected, f"{node.name} was traced with shape {list(example.shape)}")
    elif example is None or isinstance(example, (bool, int, float, str)):
        _check_equal(graph, node, example, f"{node.name} was traced as {example!r}")


def _check_equal(graph: Graph, node: Node, expected: Any, assumption: str) -> None:
    same = graph.call_function(operator.eq, (node, expected))
    same.meta["val"] = True
    graph.call_function(aten._assert_scalar.default, (same, f"{assumption}; run the passes again for this input"))
