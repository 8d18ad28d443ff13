import copy

import torch
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from fxpasses.passes import CancelCasts, EnforceOutputDtypes, PromoteBatchNorm, PromoteHalfOps
from fxpasses.passes.operators import cast_source
from fxpasses.passes.values import same_layout

aten = torch.ops.aten
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
TOLERANCE = {F16: 4e-3, BF16: 3e-2, F32: 1e-4, F64: 1e-9}


def all_passes(**kwargs):
    return [make(**kwargs) for make in (PromoteBatchNorm, PromoteHalfOps, CancelCasts, EnforceOutputDtypes)]


def fresh(inputs):
    """Copies with the same strides, gaps and offsets included."""
    return copy.deepcopy(inputs)


def in_float64(inputs):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t.clone(), inputs)


def trace(fn, *inputs, **kwargs):
    return make_fx(lambda *args: fn(*args), **{"tracing_mode": "fake"} | kwargs)(*fresh(inputs))


def export(fn, *inputs, **kwargs):
    class Module(torch.nn.Module):
        def forward(self, *args):
            return fn(*args)

    return torch.export.export(fn if isinstance(fn, torch.nn.Module) else Module(), fresh(inputs), **kwargs)


def dynamo_graph(fn, *inputs, **kwargs):
    """Dynamo's graph of `fn`, and the inputs that it takes."""
    captured = []

    def backend(gm, example_inputs):
        captured.append((gm, example_inputs))
        return gm.forward

    torch.compiler.reset()
    torch.compile(fn, backend=backend, fullgraph=True, **kwargs)(*fresh(inputs))
    return captured[0]


def casts(gm):
    """(from, to) for every cast, in order."""
    found = [(cast_source(node), node) for node in gm.graph.nodes]
    return [(source.meta["val"].dtype, node.meta["val"].dtype) for source, node in found if source is not None]


def calls(gm, target):
    return gm.graph.find_nodes(op="call_function", target=target)


def has_batch_norm(gm):
    modules = [module for module in gm.modules() if isinstance(module, torch.fx.GraphModule)]
    return any(
        "batch_norm" in str(node.target) for m in modules for node in m.graph.nodes if node.op.startswith("call")
    )


def error(actual, reference):
    return (actual.double() - reference).square().mean().sqrt().item()


def assert_matches(actual, expected, *, exactly=False, precision=None):
    """Same dtypes, strides and values. `precision` is the narrowest type that the values went through."""
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        tolerance = 0 if exactly or not want.is_floating_point() else TOLERANCE[precision or want.dtype]
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert same_layout(got, want), (got.stride(), want.stride())


class _MetadataCheck(Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(result, torch.Tensor) and node.op == "call_function":
            claimed = node.meta["val"]
            assert claimed.dtype == result.dtype, node
            if all(isinstance(size, int) for size in claimed.shape):
                assert claimed.shape == result.shape and same_layout(claimed, result), node
        return result


def run(gm, *inputs):
    """Run the graph, checking each node's meta["val"] against what it really gives."""
    gm.graph.lint()
    return _MetadataCheck(gm).run(*inputs)


def check(gm, fn, *inputs, **tolerance):
    """The graph gives what eager gives and mutates what eager mutates, and its metadata is true."""
    ours, theirs = fresh(inputs), fresh(inputs)
    assert_matches((run(gm, *ours), ours), (fn(*theirs), theirs), **tolerance)
