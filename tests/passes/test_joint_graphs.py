"""The passes on AOTAutograd's graphs, as the backend runs them."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.fx.passes.infra.pass_manager import PassManager
from torch.utils.checkpoint import checkpoint

from fxpasses.options import Options
from fxpasses.passes import CancelCasts, prepare_for_fusion, records_of, stamp_origins
from fxpasses.passes.operators import cast_source
from fxpasses.passes.rounding import removable_rounding

from .helpers import BF16, F16, F32, all_passes, assert_matches, aten, calls, casts, has_batch_norm, run, trace


def compile_with(fn, on_joint, on_part=lambda gm: None, **kwargs):
    graphs = SimpleNamespace(joint=None, parts=[])

    def partition(joint, inputs, **settings):
        on_joint(joint)
        graphs.joint = joint
        return min_cut_rematerialization_partition(joint, inputs, **settings)

    def compiler(gm, inputs):
        on_part(gm)
        graphs.parts.append(gm)
        return make_boxed_func(lambda *args: run(gm, *args))

    def backend(gm, inputs):
        stamp_origins(gm)
        table = get_decompositions([aten.silu, aten.silu_backward, aten.hardswish_backward])
        return aot_autograd(
            fw_compiler=compiler, partition_fn=partition, decompositions=table, keep_inference_input_mutations=True
        )(gm, inputs)

    torch.compiler.reset()
    return torch.compile(fn, backend=backend, fullgraph=True, **kwargs), graphs


def prepare(gm, **options):
    prepare_for_fusion(gm, Options(**options), lambda node: True)
    gm.recompile()


def marks(gm):
    return [mark for node in gm.graph.nodes if node.op == "call_function" and (mark := removable_rounding(node))]


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.linspace(-1, 1, y.numel()).view(y.shape).to(y))
    return y, x.grad, [p.grad for p in model.parameters()], list(model.buffers())


def managed(gm):
    PassManager(all_passes())(gm)


@pytest.mark.parametrize(
    "on_joint, on_part, dynamic",
    [
        (prepare, prepare, False),
        (prepare, CancelCasts(), True),
        (managed, lambda gm: None, False),
        (lambda gm: None, managed, False),
        (lambda gm: prepare(gm, math="half"), lambda gm: None, False),
    ],
    ids=["marked", "dynamic", "passes_on_joint", "passes_on_parts", "half"],
)
def test_training_step_matches_eager(on_joint, on_part, dynamic):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.SiLU(), nn.BatchNorm2d(3), nn.Tanh())
    eager = copy.deepcopy(model)
    x = torch.randn(4, 3, 5, 6).half().to(memory_format=torch.channels_last)
    compiled, graphs = compile_with(model, on_joint, on_part, dynamic=dynamic)
    assert_matches(step(compiled, x), step(eager, x), precision=BF16)
    assert len(graphs.parts) == 2 and not any(map(has_batch_norm, graphs.parts))


def test_marks_survive_partitioning_and_a_second_run():
    compiled, graphs = compile_with(nn.Sequential(nn.BatchNorm1d(3), nn.SiLU(), nn.Tanh()), prepare)
    step(compiled, torch.randn(8, 3).half())
    joint = marks(graphs.joint)
    assert joint and all(mark.kept is None for mark in joint)
    assert {mark for part in graphs.parts for mark in marks(part)} == set(joint)
    for gm in (graphs.joint, *graphs.parts):
        before = str(gm.graph), marks(gm)
        prepare(gm)
        assert (str(gm.graph), marks(gm)) == before


def test_a_rounding_that_only_backward_compares_stays_in_forward():
    def fn(x):
        return F.hardswish(x * 1.1)

    compiled, graphs = compile_with(fn, prepare, CancelCasts())
    x = torch.linspace(-4, 4, 999).half().requires_grad_()
    assert torch.equal(compiled(x), fn(x))
    assert casts(graphs.parts[0]) == [(F16, F32), (F32, F16)] * 2


def test_records_follow_the_decision_on_a_mark():
    compiled, graphs = compile_with(lambda x: x * 2 + 1, prepare, CancelCasts())
    compiled(torch.randn(4).half().requires_grad_())
    forward = [cast for cast in records_of(graphs.joint).casts if not cast.site.backward]
    assert [cast.kept for cast in forward] == [True, False, False, True]


def test_cse_cannot_merge_a_kept_rounding_into_a_marked_one():
    def fn(x):
        return (x * 3.3).sin(), (x * 3.3).float().cos()

    compiled, graphs = compile_with(fn, prepare)
    compiled(torch.randn(4).half().requires_grad_())
    rounded = [user for mul in calls(graphs.parts[0], aten.mul.Tensor) for user in mul.users if cast_source(user)]
    assert rounded and not any(map(removable_rounding, rounded))


def test_origins_under_dynamo():
    def fn(x, weight, buffer):
        with torch.autocast("cpu", dtype=BF16):
            y = x @ weight
        buffer[:] = x
        return F.silu(y).double(), checkpoint(lambda t: t.sin().half() * 2, x, use_reentrant=False), buffer * 2

    compiled, graphs = compile_with(fn, prepare)
    compiled(torch.randn(4, 4), torch.randn(4, 4, requires_grad=True), torch.zeros(4, 4).half())
    found = [cast for cast in records_of(graphs.joint).casts if not cast.site.backward]
    assert {(c.origin, c.site.code) for c in found if c.origin == "autocast"} == {("autocast", "y = x @ weight")}
    assert {c.target for c in found if c.origin == "user"} == {torch.float64, F16}
    assert {c.origin for c in found} == {"user", "autocast", "promotion"}
    assert not [c for c in found if c.rounding]


def test_checkpointing_saves_no_fp32_copy():
    def fn(x):
        for _ in range(2):
            x = checkpoint(lambda t: F.silu(t @ t).tanh(), x, use_reentrant=False)
        return x

    compiled, graphs = compile_with(fn, prepare)
    x = torch.randn(4, 4).half().requires_grad_()
    assert_matches(torch.autograd.grad(compiled(x).sum(), x), torch.autograd.grad(fn(x).sum(), x), precision=BF16)
    assert {node.meta["val"].dtype for node in graphs.parts[1].graph.find_nodes(op="placeholder")} == {F16}


def test_a_submodules_math_mode_reaches_its_backward():
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Sigmoid()))
    compiled, graphs = compile_with(model, lambda gm: prepare(gm, math={"1": "native"}))
    step(compiled, torch.randn(4).half())
    targets = aten.tanh, aten.tanh_backward, aten.sigmoid, aten.sigmoid_backward
    assert [calls(graphs.joint, target.default)[0].meta["val"].dtype for target in targets] == [F32, F32, F16, F16]


def test_only_promotable_operators_are_promoted_and_casts_have_one_spelling():
    def fn(x):
        y = torch.ops.prims.convert_element_type(x.sin().cos(), F32)
        return aten._to_copy(y + 1, dtype=BF16, layout=torch.strided, device=x.device)

    gm = trace(fn, torch.randn(4).half())
    prepare_for_fusion(gm, Options(), lambda node: node.target is aten.cos.default)
    assert calls(gm, aten.sin.default)[0].meta["val"].dtype == F16
    assert [node.kwargs for node in calls(gm, aten._to_copy.default)] == [{"dtype": d} for d in (F32, F16, F32, BF16)]
