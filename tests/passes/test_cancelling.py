import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxpasses.passes import CancelCasts, PromoteHalfOps, optimize, records_of

from .helpers import (
    BF16,
    F16,
    F32,
    F64,
    assert_matches,
    aten,
    calls,
    casts,
    check,
    dynamo_graph,
    export,
    fresh,
    run,
    trace,
)


def cancelled(fn, *inputs, policy="exact", **kwargs):
    gm = CancelCasts(policy)(trace(fn, *inputs, **kwargs)).graph_module
    assert not CancelCasts(policy)(gm).modified
    return gm


@pytest.mark.parametrize(
    "types, left",
    [
        ((F16, F32, F16), []),
        ((F16, F32, F64), [(F16, F64)]),
        ((BF16, F32, F16), [(BF16, F16)]),
        ((F16, F32, F64, F32, F16), []),
        ((torch.int8, F16, torch.int32), [(torch.int8, torch.int32)]),
        ((F32, F16, F32), [(F32, F16), (F16, F32)]),
        ((F16, BF16, F16), [(F16, BF16), (BF16, F16)]),
        ((torch.int32, F32, torch.int32), [(torch.int32, F32), (F32, torch.int32)]),
        ((torch.int64, torch.bool, torch.int32), [(torch.int64, torch.bool), (torch.bool, torch.int32)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("policy", ["exact", "promotion"])
def test_only_lossless_casts_go(types, left, policy):
    def fn(x):
        for dtype in types[1:]:
            x = x.to(dtype)
        return x.flip(0)

    x = (torch.randn(64) * 100).to(types[0])
    gm = cancelled(fn, x, policy=policy)
    assert casts(gm) == left
    check(gm, fn, x, exactly=True)


MOVES = {
    "view": lambda t: t.view(2, 12),
    "permute": lambda t: t.t(),
    "reshape_copy": lambda t: t.t().reshape(-1),
    "expand": lambda t: t[None].expand(3, 4, 6),
    "slice": lambda t: t[1:, ::2],
    "split": lambda t: t.split(2)[1],
    "cat": lambda t: torch.cat([t, t[:1]]),
}


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_casts_meet_across_moves(move, pre_dispatch):
    def exact(x):
        return MOVES[move](x.float()).half()

    def rounded(x):
        return MOVES[move](x * 3) + 1

    x = torch.randn(4, 6).half()
    gm = cancelled(exact, x, pre_dispatch=pre_dispatch)
    assert casts(gm) == []
    check(gm, exact, x, exactly=True)

    gm = optimize(trace(rounded, x, pre_dispatch=pre_dispatch))
    assert casts(gm) == [(F16, F32), (F32, F16)]
    check(gm, lambda x: rounded(x.float()).half(), x, exactly=True)


def test_a_cast_moves_onto_the_other_operands_of_cat():
    def fn(x, y):
        return torch.cat([x * 3, y]) + 1

    inputs = torch.randn(4).half(), torch.randn(5).half()
    gm = optimize(trace(fn, *inputs))
    assert casts(gm) == [(F16, F32), (F16, F32), (F32, F16)]
    check(gm, lambda x, y: fn(x.float(), y.float()).half(), *inputs, exactly=True)


def test_all_removes_round_trips_of_any_origin():
    def fn(x):
        return x.float().half().t().float().double() + 1, x.int().double()

    x = torch.randn(3, 3, dtype=F64)
    gm = cancelled(fn, x, policy="all")
    assert casts(gm) == [(F64, torch.int32), (torch.int32, F64)]
    assert_matches(run(gm, x), (x.t() + 1, x.trunc() + 0), exactly=True)


VISIBLE = {
    "returned": lambda y, out: y,
    "compared": lambda y, out: y > 1,
    "tested for inf": lambda y, out: y.isinf(),
    "bit-cast": lambda y, out: y.view(torch.int16) + 0,
    "cast to an integer": lambda y, out: y.int(),
    "written in place": lambda y, out: out.copy_(y),
    "step function": lambda y, out: y[1:].floor(),
    "widens it": lambda y, out: y.float().cos(),
    "the user wrote a cast": lambda y, out: y.sum(dtype=F32),
    "the user casts it": lambda y, out: y.float().half() * 2,
    "reads the value as it is stored": lambda y, out: y @ y,
}


@pytest.mark.parametrize("reason", VISIBLE)
def test_all_readers_of_a_visible_value_see_it_rounded(reason):
    def fn(x, out):
        y = x * 3.3
        return y - 1, VISIBLE[reason](y, out)

    inputs = torch.linspace(-3, 3, 101).half(), torch.zeros(101).half()
    gm = optimize(export(fn, *inputs).module())
    assert torch.equal(gm(*fresh(inputs))[0], fn(*fresh(inputs))[0])
    assert any(reason in cast.reason for cast in records_of(gm).casts if cast.kept and not cast.exact)
    check(gm, fn, *inputs, precision=F16)


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize("policy, dtype, via", [("exact", F16, F32), ("all", F32, F16)])
def test_outputs_alias_neither_inputs_nor_each_other(policy, dtype, via):
    def fn(x):
        y = x.flip(0)
        return x.to(via).to(dtype), x.to(via)[1:].to(dtype).view(-1), y, y.to(via).to(dtype), x.to(dtype, copy=True)

    x = torch.arange(6).to(dtype)
    gm = cancelled(fn, x, policy=policy)
    assert len({storage(tensor) for tensor in (x, *gm(x))}) == 6
    assert casts(gm) == [(dtype, dtype)]
    check(gm, fn, x, exactly=True)


def source_written_later(x):
    copy = x.float().half()
    x.mul_(2)
    return copy.flip(0)


def source_written_between(x):
    wide = x.float()
    x[1:].mul_(2)
    return wide.half().flip(0), x.float().flip(0)


def middle_written(x):
    wide = x.float()
    wide[1:].add_(0.3)
    return wide.half(), x.float()


def result_written(x):
    return x.float().half().add_(1).flip(0)


def written_through_dropout(x):
    copy = x.float().half()
    torch.nn.functional.dropout(copy, training=False).add_(1)
    return copy.flip(0)


def read_by_offset(x):
    return x[2:].float().half().as_strided((2,), (1,), 0).flip(0)


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        source_written_later,
        source_written_between,
        middle_written,
        result_written,
        written_through_dropout,
        read_by_offset,
    ],
)
def test_no_read_moves_past_a_mutation(fn, pre_dispatch):
    x = torch.randn(5).half()
    check(cancelled(fn, x, pre_dispatch=pre_dispatch), fn, x, exactly=True)


def test_a_cast_that_changes_the_layout_stays():
    def fn(x):
        return x.float().to(F16, memory_format=torch.channels_last)

    x = torch.randn(2, 3, 4, 5).half()
    check(cancelled(fn, x), fn, x, exactly=True)


def test_a_long_chain_of_views_needs_no_recursion():
    def fn(x):
        x = x * 3
        for _ in range(1100):
            x = x.t()
        return x + 1

    gm = PromoteHalfOps()(trace(fn, torch.randn(2, 3).half())).graph_module
    assert CancelCasts()(gm).modified
    assert len(casts(gm)) == 2 and len(calls(gm, aten.t.default)) == 1100


def test_records_give_types_origin_line_and_fate():
    def fn(x):
        return (x * 2 + 1).float().half().flip(0)

    found = records_of(optimize(torch.fx.symbolic_trace(fn), (torch.randn(3).half(),))).casts
    assert sorted((c.origin, c.exact, c.kept) for c in found) == [
        ("promotion", False, False),
        ("promotion", False, True),
        ("promotion", True, False),
        ("promotion", True, True),
        ("user", False, False),
        ("user", True, False),
    ]
    for cast in records_of(optimize(dynamo_graph(fn, torch.randn(3).half())[0])).casts:
        assert cast.reason and cast.site.location == f"{__file__}:{fn.__code__.co_firstlineno + 1}"
        assert cast.site.code == "return (x * 2 + 1).float().half().flip(0)"


STEPS = [
    *[lambda a, b, dtype=dtype: a.to(dtype) for dtype in (F16, BF16, F32, F64, torch.int16, F16, F32, F32)],
    lambda a, b: a.to(a.dtype, copy=True),
    lambda a, b: a.t(),
    lambda a, b: a.reshape(-1).view(4, 4),
    lambda a, b: a[:1].expand(4, 4),
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: a + b,
    lambda a, b: a if 0 in a.stride() else a.add_(1),
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(range(len(STEPS))), st.integers(1, 3), st.integers(1, 9)), min_size=4, max_size=14
    ),
    st.sampled_from([F16, BF16, F32]),
)
def test_exact_policy_keeps_every_bit_and_alias_of_random_programs(steps, dtype):
    def fn(x):
        values = [x]
        for step, first, second in steps:
            values.append(STEPS[step](values[-min(first, len(values))], values[-min(second, len(values))]))
        return values[-1], values[-3], values[len(values) // 2]

    def aliases(function):
        argument = x.clone()
        pointers = [storage(tensor) for tensor in (argument, *function(argument))]
        return [pointers.index(pointer) for pointer in pointers]

    x = (torch.randn(4, 4) * 10).to(dtype)
    gm = cancelled(fn, x)
    check(gm, fn, x, exactly=True)
    assert aliases(gm) == aliases(fn)
    for policy in ("promotion", "all"):
        assert aliases(optimize(gm, casts=policy)) == aliases(fn)
