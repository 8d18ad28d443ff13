import pytest
import torch
import torch.nn.functional as F

from fxpasses.passes import PromoteHalfOps, optimize, records_of

from .helpers import BF16, F16, F32, aten, calls, casts, check, error, export, in_float64, trace


def promoted(fn, *inputs, **kwargs):
    gm = PromoteHalfOps()(trace(fn, *inputs, **kwargs)).graph_module
    assert not PromoteHalfOps()(gm).modified
    return gm


def half_arithmetic(gm):
    """The operators other than casts that read a half tensor and compute something from it."""
    return [
        node
        for node in gm.graph.nodes
        if node.op == "call_function"
        and not getattr(node.target, "is_view", True)
        and node.target not in (aten._to_copy.default, aten._assert_tensor_metadata.default)
        and any(getattr(n.meta["val"], "dtype", None) in (F16, BF16) for n in node.all_input_nodes)
    ]


PROGRAMS = {
    "arithmetic": lambda x, y: torch.add(x * y, y, alpha=2) / 3 - 1,
    "functions": lambda x, y: (x.exp(), y.tanh(), F.gelu(x), F.silu(y), F.hardswish(x), x.lerp(y, 0.25)),
    "extremes": lambda x, y: (torch.max(x, y), x.clamp(-0.3, 0.7), x.relu(), x.amax(0), *y.min(1), x.argmax()),
    "sums": lambda x, y: (x.sum(), y.mean(1), x.cumsum(1), x.prod(0), torch.linalg.vector_norm(y)),
    "moments": lambda x, y: (*torch.var_mean(x, 1), y.std(0)),
    "softmax": lambda x, y: (x.softmax(-1), y.log_softmax(0), x.softmax(0, dtype=F32)),
    "dtype_argument": lambda x, y: (
        x.sum(0, dtype=F32),
        y.float().mean(1, dtype=x.dtype),
        (x > 0).cumsum(1, dtype=x.dtype),
    ),
    "integer_result": lambda x, y: (x.sum(0, dtype=torch.int64), x.isnan(), x < y, y.any()),
    "mixed": lambda x, y: (x * y.float(), x + torch.arange(6), x * (y > 0), x.half() + y.bfloat16(), x.double() - y),
    "zero_dim": lambda x, y: (x * y.float().sum(), x[0, 0] * y.float().sum(), x[0, 0] + torch.arange(6)),
}


@pytest.mark.parametrize("dtype, pre_dispatch", [(F16, False), (BF16, True)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_half_arithmetic_is_left_and_results_match(name, dtype, pre_dispatch):
    inputs = torch.randn(4, 6).to(dtype), torch.randn(4, 6).to(dtype)
    gm = promoted(PROGRAMS[name], *inputs, pre_dispatch=pre_dispatch)
    assert [n for n in half_arithmetic(gm) if n.target is not aten.to.dtype] == []
    check(gm, PROGRAMS[name], *inputs, precision=dtype)


def test_a_value_is_widened_once():
    gm = promoted(lambda x: (x * x, x.sin(), x.sum()), torch.randn(5).half())
    assert casts(gm) == [(F16, F32), (F32, F16), (F32, F16), (F32, F16)]
    assert [(p.stored, p.computed, p.accumulated) for p in records_of(gm).promotions][1:] == [
        (F16, F32, None),
        (F16, F32, F32),
    ]


def test_a_value_is_widened_again_after_it_is_written():
    def fn(x):
        before = x * 2
        x[1:].add_(5)
        return before, x * 2

    x = torch.randn(5).half()
    check(optimize(trace(fn, x)), fn, x, exactly=True)


def test_data_movement_and_matrix_products_are_left_alone():
    def fn(x, mask):
        moved = torch.cat([x.t().clone(), F.pad(x[:1], (0, 0, 1, 2))]).gather(0, mask.long())
        return torch.where(mask, moved, x).masked_fill(mask, 1) @ x

    assert not PromoteHalfOps()(trace(fn, torch.randn(4, 4).half(), torch.rand(4, 4) > 0.5)).modified


def test_where_converts_its_operands_explicitly():
    def fn(x, wide, scalar):
        return torch.where(wide > 0, x, wide), torch.where(wide > 0, x, scalar)

    inputs = torch.randn(8).half(), torch.randn(8), torch.tensor(0.1)
    gm = promoted(fn, *inputs)
    assert casts(gm) == [(F16, F32), (F32, F16)]
    check(gm, fn, *inputs, exactly=True)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_promotion_changes_no_meaning(dtype):
    def fn(x, scalar):
        comparisons = x == 0.3, x > 0.3, x <= 0.1, x == scalar, x == 2049, x == torch.full((7,), 2049), x < 1e9
        steps = x.nan_to_num(), x.nan_to_num(1, 5), x % 0.3, F.threshold(x, 0.3, 7), F.hardshrink(x, 0.3)
        return comparisons, steps, x.nextafter(x * 2), x.logical_and(torch.full((7,), 1e-30))

    inputs = torch.tensor([0.3, 0.1, 2048, 0.9, torch.inf, -torch.inf, torch.nan], dtype=dtype), torch.tensor(0.3)
    check(optimize(trace(fn, *inputs)), fn, *inputs, exactly=True)


def test_a_size_known_at_run_time_is_rounded_before_a_comparison():
    def fn(x):
        return x == x.shape[0]

    gm = promoted(fn, torch.zeros(5, dtype=BF16), tracing_mode="symbolic")
    x = torch.full((257,), 256, dtype=BF16)
    assert fn(x).all()
    check(gm, fn, x)


def test_an_integer_operand_is_rounded_to_half_as_in_eager():
    inputs = torch.full((3,), 2048.0).half(), torch.tensor([2049, 2050, 4097])
    check(optimize(trace(torch.sub, *inputs)), torch.sub, *inputs, exactly=True)


def test_strides_survive_widening_an_expanded_or_sliced_operand():
    def fn(gate, x):
        y = gate.expand(x.shape) * x
        return y, y.permute(0, 2, 3, 1).reshape(-1), y.reshape(-1), x[:, :, ::2] + 1

    inputs = torch.randn(1, 3, 1, 1).half(), torch.randn(2, 3, 4, 5).half().to(memory_format=torch.channels_last)
    check(optimize(trace(fn, *inputs)), fn, *inputs)


def test_layer_and_group_norm_are_promoted_whole():
    def fn(x, weight):
        return F.layer_norm(x, (6,), weight), F.group_norm(x, 2, weight, weight)

    inputs = torch.randn(4, 6).half(), torch.randn(6).half()
    gm = optimize(export(fn, *inputs).module())
    assert not half_arithmetic(gm) and calls(gm, aten.layer_norm.default)
    check(gm, fn, *inputs)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_default_policy_is_closer_to_float64_than_eager(dtype):
    def fn(x, y):
        return ((x * y + x).tanh() * y - x.sigmoid()) * 3

    inputs = torch.randn(4096).to(dtype), torch.randn(4096).to(dtype)
    gm, exact = trace(fn, *inputs), fn(*in_float64(inputs))
    assert casts(optimize(gm)) == [(dtype, F32), (dtype, F32), (F32, dtype)]
    assert error(optimize(gm)(*inputs), exact) < 0.7 * error(fn(*inputs), exact)


def test_exact_policy_rounds_wherever_eager_rounds():
    def fn(x, y):
        return (x * y + x) / y - x

    inputs = torch.randn(4096).half(), torch.randn(4096).half()
    check(optimize(trace(fn, *inputs), casts="exact"), fn, *inputs, exactly=True)
