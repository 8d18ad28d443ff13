import linecache

import pytest
import torch
from torch import nn

import fxpasses
from fxpasses.fusion import crossing
from fxpasses.fusion.evaluator import Evaluator
from fxpasses.options import Options
from fxpasses.pipeline.compiler import Compiler
from tests.audit.models import Net, bn_inputs, bn_silu, net


def test_the_motivating_program_is_one_kernel_whose_casts_have_origins_and_lines():
    x, *rest = bn_inputs()
    report = fxpasses.audit(bn_silu, x, *rest)
    assert [(c.source, c.target, c.origin, c.exact, c.kept, c.place.code.split()[0]) for c in report.casts] == [
        ("fp16", "fp32", "promotion", True, True, "y,"),
        ("fp32", "fp16", "promotion", False, True, "y,"),
        ("fp16", "fp32", "user", True, True, "t"),
        ("fp32", "fp16", "user", False, True, "return"),
    ]
    for cast in report.casts:
        file, line = cast.place.location.rsplit(":", 1)
        assert linecache.getline(file, int(line)).strip() == cast.place.code
    assert [(p.operator, p.stored, p.computed, p.accumulated) for p in report.promotions] == [
        ("batch_norm", "fp16", "fp32", "fp32")
    ]
    assert [(o.expected, o.delivered) for o in report.outputs] == [(t, t) for t in ("fp16", "fp32", "fp32", "fp16")]
    (region,) = report.regions
    assert region.bytes_after == 3 * x.nbytes + 8 * rest[0].nbytes
    assert (report.graphs, report.aten) == (["forward"], [])
    assert f"on cpu. It is audited as if it were fused, with plans for the {report.planned_for}" in str(report)
    assert report.planned_for == (torch.cuda.get_device_name() if torch.cuda.is_available() else "H100")


@pytest.mark.parametrize(("policy", "removed"), [("exact", 0), ("promotion", 2), ("all", 4)])
def test_casts_follow_the_policy(policy, removed):
    report = fxpasses.audit(lambda x: (x.sin().cos().float() * 2).sum(), torch.randn(64).half(), casts=policy)
    assert sum(not cast.kept for cast in report.casts) == removed
    assert all(cast.why for cast in report.casts)


def test_bytes_before_are_eagers_and_leave_recomputation_out():
    x = torch.randn(1000).half().requires_grad_()
    forward, backward = fxpasses.audit(lambda x: torch.nn.functional.silu(x * 2), x).regions
    assert (forward.operators, forward.bytes_before, forward.bytes_after) == (("mul", "silu"), 8000, 4000)
    assert backward.operators == ("recomputed mul", "silu_backward", "mul")
    assert (backward.bytes_before, backward.bytes_after) == (10000, 6000)


def test_backward_and_outputs_are_named_as_the_user_knows_them(report):
    gradients = [f"gradient of {name}" for name, _ in Net().named_parameters()]
    assert [o.name for o in report.outputs] == ["output['logits']", "output['loss']", *gradients]
    assert {(call.graph, call.operator, call.place.module) for call in report.aten} == {
        (graph, operator, module)
        for graph, operator in (("forward", "addmm"), ("backward", "mm"))
        for module in ("first", "last")
    }


def test_the_tables_describe_what_the_backend_compiles(report):
    model, inputs, kwargs = net()
    graphs = []
    result = torch.compile(model, backend=Compiler(Options(), Evaluator(), graphs.append))(*inputs, **kwargs)
    (result["loss"] + result["logits"].square().sum()).backward()
    assert [region.bytes_after for region in report.regions] == [
        region.bytes for graph in graphs for region in graph.program.schedule.regions
    ]
    assert [cast.kept for cast in report.casts] == [cast.kept for cast in graphs[0].records.casts]


def test_an_exported_program_keeps_origins_lines_and_submodules_inside_autocast():
    model, inputs, kwargs = net()
    with torch.no_grad():
        report = fxpasses.audit(torch.export.export(model, inputs, kwargs), run=True)
    assert report.graphs == ["forward"]
    assert {cast.place.module for cast in report.casts if cast.origin == "autocast"} == {"first", "last"}
    assert [cast.place.code.split()[0] for cast in report.casts if cast.origin == "user"] == ["logits", "return"]
    assert [error.name for error in report.errors] == ["output['logits']", "output['loss']"]


def test_math_is_chosen_by_submodule():
    report = fxpasses.audit(nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(8).half(), math={"1": "native"})
    assert [(p.operator, p.place.module) for p in report.promotions] == [("tanh", "0")]


def test_graph_breaks_follow_the_examples_values():
    def branching(x):
        y = x.exp()
        if y.sum() > 0:
            return y.sin()
        return y.cos()

    report = fxpasses.audit(branching, torch.randn(8).half())
    assert report.graphs == ["forward 1", "forward 2"]
    assert report.regions[-1].operators == ("sin",)
    assert [each.place.code for each in report.breaks] == ["if y.sum() > 0:"]
    assert report.outputs[-1].name == "output"
    assert "2 graphs" in str(report)


def test_a_whole_graph_is_not_run():
    x = torch.zeros((), dtype=torch.float16).expand(1 << 20, 1 << 20)
    (region,) = fxpasses.audit(lambda x: x + 1, x).regions
    assert region.bytes_after > 1 << 41


def test_dynamic_sizes_are_reported_at_the_examples():
    x = torch.randn(24, 16).half()
    torch._dynamo.mark_dynamic(x, 0)
    report = fxpasses.audit(lambda x: (x.softmax(1), x.shape[0] * 2), x)
    assert [(region.shape, region.bytes_after) for region in report.regions] == [((24, 16), 2 * x.nbytes)]
    assert "24x16" in report.picture()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("model.pt2",), {}, "cannot audit a str; pass a module"),
        ((nn.Tanh,), {}, "cannot audit a class"),
        ((nn.Linear(4, 4),), {}, "Linear fails on these inputs .*missing"),
        ((nn.Linear(4, 4), torch.ones(3)), {}, "Linear fails on these inputs .*shapes"),
        ((nn.Linear(4, 4), torch.ones(3)), {"run": True}, "Linear fails on these inputs .*shapes"),
        ((nn.LazyLinear(4), torch.ones(3)), {}, "lazy parameters"),
        ((lambda n: n + 1, 2), {}, "no tensor operator"),
        ((torch.fx.symbolic_trace(nn.Tanh()),), {}, "missing a required argument"),
        ((nn.Tanh(), torch.ones(3, device="meta")), {"run": True}, "cannot run tensors on meta"),
        ((nn.Tanh(), torch.ones(3)), {"casts": "some"}, "unknown casts policy 'some'"),
        ((nn.Tanh(), torch.ones(3)), {"labels": 1}, "unknown option 'labels'"),
        ((nn.Tanh(), torch.ones(3)), {"kwargs": [1]}, "kwargs is a list"),
        ((nn.Tanh(), torch.ones(3)), {"run": "no"}, "use True or False"),
        ((nn.Sequential(nn.Tanh()), torch.ones(3)), {"math": {"head": "half"}}, "names the submodule 'head'"),
    ],
)
def test_bad_input_gets_one_line(arguments, options, message):
    with pytest.raises(fxpasses.FxPassesError, match=message) as caught:
        fxpasses.audit(*arguments, **options)
    assert "\n" not in str(caught.value)


def test_a_fault_of_ours_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr("fxpasses.cuda.compile_graph", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError), torch._dynamo.config.patch(suppress_errors=True):
        fxpasses.audit(nn.Tanh(), torch.ones(3))


def test_a_transposed_copy_is_a_region_of_its_own(monkeypatch):
    monkeypatch.setattr(crossing, "MIN_ELEMENTS", 1000)
    monkeypatch.setattr(crossing, "MIN_REDUCED", 16)
    x, y = torch.randn(37, 50), torch.randn(50, 37)
    report = fxpasses.audit(lambda x, y: (x * y.T).softmax(1), x, y, run=True)
    copy, softmax = report.regions
    assert (copy.operators, copy.bytes_before, copy.bytes_after) == (("clone",), 0, 2 * y.nbytes)
    assert softmax.operators == ("mul", "softmax")
    assert "_transposed" in report.picture() and "_transposed" in report.script(1)
