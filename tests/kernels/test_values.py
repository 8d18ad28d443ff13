"""Unusual numbers, and the types that hold few of them."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.conformance.judge import assert_like_eager
from tests.kernels.programs import BF16, FLOAT, HALF, randn
from tests.kernels.support import GPU, Compiled

on_kernels = pytest.mark.parametrize("target", ["emulator", GPU])
INF, NAN = float("inf"), float("nan")


def special(dtype):
    limits = torch.finfo(dtype)
    magnitudes = [0.0, limits.tiny * limits.eps, limits.tiny / 2, limits.tiny, 0.5, 1, 2.5, limits.max, INF]
    return torch.tensor([NAN, *magnitudes, *(-m for m in map(float, magnitudes))], dtype=torch.float64).to(dtype)


def assert_identical(ours, eager, signed_zeros=True):
    for number, (got, want) in enumerate(zip(ours, eager, strict=True)):
        assert got.dtype == want.dtype, number
        got, want = got.cpu().double(), want.cpu().double()
        same = (got == want) & ((got.signbit() == want.signbit()) | (not signed_zeros))
        wrong = ~(same | (got.isnan() & want.isnan()))
        assert not wrong.any(), (number, wrong.nonzero()[:4].tolist(), got[wrong][:4], want[wrong][:4])


def run_both(compiled, *inputs):
    inputs = [x.to(compiled.device) for x in inputs]
    results = compiled.run(*inputs), compiled.fn(*inputs)
    compiled.assert_all_fused()
    return results


@on_kernels
@pytest.mark.parametrize(("dtype", "math"), [(HALF, "fp32"), (HALF, "native"), (BF16, "native"), (FLOAT, "fp32")])
def test_arithmetic_on_special_values_is_exact(target, dtype, math):
    def signed(a, b):
        return a + b, a - b, a * b, -a, a.abs(), a * 1, a + 0, a < b, a != b, a.floor(), a.isinf(), a.nan_to_num()

    def unsigned(a, b):  # eager's own kernels disagree on the sign of max(0, -0)
        return torch.maximum(a, b), torch.minimum(a, b), a.relu(), a.clamp(-1, 1)

    a, b = torch.cartesian_prod(special(dtype), special(dtype)).t().contiguous()
    ours, eager = run_both(Compiled(lambda a, b: (signed(a, b), unsigned(a, b)), target, math=math), a, b)
    assert_identical(ours[0], eager[0])
    assert_identical(ours[1], eager[1], signed_zeros=False)


CLAMPS = [
    lambda a, b: a.clamp(max=8).relu() == a,
    lambda a, b: a.clamp(0, 8) == 8,
    lambda a, b: a.maximum(b).relu() != b,
    lambda a, b: a.maximum(-a).maximum(b),
    lambda a, b: a.abs().maximum(b.abs()) <= 6,
    lambda a, b: (-a).minimum(b).minimum(a),
    lambda a, b: (y := a.where(a < 8, 8)).where(y > 0, 0) == a,
    lambda a, b: (y := a.where(a > -a, -a)).where(y > b, b),
    lambda a, b: a.long().clamp(0, 8) == a,
    lambda a, b: (-a).view(-1, 8).amax(1),
]


@on_kernels
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_chains_of_integer_minima_and_maxima(target, dtype):
    """ptxas miscompiles these if it sees them whole. Each has a length of its own, and so a region."""
    limits = torch.iinfo(dtype)
    numbers = torch.tensor([limits.min + 1, -9, -8, -2, -1, 0, 1, 2, 7, 8, 9, limits.max], dtype=dtype)
    pairs = [torch.cartesian_prod(numbers, numbers).t().repeat(1, n + 1) for n in range(len(CLAMPS))]
    compiled = Compiled(lambda *pairs: [f(*pair) for f, pair in zip(CLAMPS, pairs, strict=True)], target)
    for number, (got, want) in enumerate(zip(*run_both(compiled, *pairs), strict=True)):
        assert torch.equal(got, want), number


@pytest.mark.parametrize("target", ["evaluator", "emulator", GPU])
@pytest.mark.parametrize("dtype", [HALF, BF16, FLOAT])
def test_functions_of_special_values(target, dtype):
    def fn(x):
        functions = (torch.sigmoid, torch.tanh, torch.exp, torch.log, torch.rsqrt, torch.reciprocal, torch.sign)
        return [f(x) for f in (*functions, F.silu, F.softplus, F.elu, F.leaky_relu, F.hardsigmoid, F.logsigmoid)]

    ours, eager = run_both(Compiled(fn, target), special(dtype))
    limits = torch.finfo(dtype)
    torch.testing.assert_close(ours, eager, equal_nan=True, rtol=4 * limits.eps, atol=2 * limits.tiny * limits.eps)


@on_kernels
@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_of_nan_and_infinity(target, dim):
    def fn(x):
        return (
            x.sum(dim),
            x.mean(dim),
            x.var(dim),
            x.amax(dim),
            *x.min(dim),
            x.argmax(dim),
            x.softmax(dim),
            x.logsumexp(dim),
        )

    torch.manual_seed(0)
    x = randn(8, 200, dtype=FLOAT)
    x[0, 0] = x[1, 199] = x[1, 50] = NAN
    x[2, 0] = x[3, 77] = x[4, 3] = INF
    x[4, 150] = x[5] = x[6, :199] = -INF
    ours, eager = run_both(Compiled(fn, target), x if dim else x.t().contiguous())
    torch.testing.assert_close(ours, eager, equal_nan=True)


@on_kernels
@pytest.mark.parametrize("nhwc", [False, True])
def test_a_large_mean_and_an_outlier_first(target, nhwc):
    torch.manual_seed(0)
    x = randn(16, 8, 12, 12, dtype=FLOAT, nhwc=nhwc)
    x[:, :4] += 1e4
    x[0, 4:, 0, 0] = 1e4
    compiled = Compiled(lambda x: (x.var((0, 2, 3)), F.batch_norm(x, None, None, training=True)), target)
    (variance, normalised), _ = run_both(compiled, x)
    exact = compiled.fn(x.double())
    # E[x²] - E[x]² would be off by about 8, and a float holds the mean to 5e-4.
    torch.testing.assert_close(variance.cpu().double(), exact[0], rtol=2e-4, atol=0)
    torch.testing.assert_close(normalised.cpu().double(), exact[1], rtol=2e-4, atol=3e-3)


@on_kernels
@pytest.mark.parametrize("length", [37, 203])
def test_equal_elements_have_no_variance_where_a_row_ends_inside_a_vector(target, length):
    torch.manual_seed(0)
    level = randn(64, 1) * 1000
    (variance, mean), _ = run_both(Compiled(lambda x: torch.var_mean(x.float(), 1), target), level.repeat(1, length))
    assert not variance.any()
    assert torch.equal(mean.cpu(), level[:, 0].float())


@on_kernels
@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_fp8_casts_on_every_bit_pattern(target, fp8):
    def fn(small, halves, bfloats, floats):
        return small.float(), small.half(), small.bfloat16(), halves.to(fp8), bfloats.to(fp8), floats.to(fp8)

    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    # Every tie is among the floats that are bfloat16s; their neighbours must not round as it does.
    neighbours = ((patterns.int() << 16) + torch.tensor([[-1], [1]], dtype=torch.int32)).view(FLOAT)
    small = torch.arange(256, dtype=torch.uint8).view(fp8)
    assert_identical(*run_both(Compiled(fn, target), small, patterns.view(HALF), patterns.view(BF16), neighbours))


@on_kernels
@pytest.mark.parametrize(("dtype", "math"), [(HALF, "native"), (HALF, "half"), (BF16, "half")])
def test_half_arithmetic_runs_packed_and_stays_close(target, dtype, math):
    def fn(x, y):
        t = (x * y + x).relu()
        return t.sum(1), t.mean(0), t.var(1), F.batch_norm(t, None, None, training=True)

    torch.manual_seed(0)
    x, y = randn(96, 200, dtype=dtype), randn(200, dtype=dtype)
    compiled = Compiled(fn, target, math=math)
    for got, want, exact in zip(*run_both(compiled, x, y), fn(x.double(), y.double()), strict=True):
        assert got.dtype == want.dtype
        assert (got.cpu().double() - exact).norm() <= 3 * torch.finfo(dtype).eps * exact.norm()
    assert any("packed<" in source.code for source in compiled.sources)


LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table) * 2,
    "index": lambda table, ids: table[ids].sum(1),
    "gather": lambda table, ids: table.gather(1, ids[None]).exp(),
    "cross_entropy": lambda table, ids: F.cross_entropy(table[:3], ids),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_is_an_error_and_no_wild_read(name):
    compiled, table = Compiled(LOOKUPS[name], "emulator"), randn(8, 8, dtype=FLOAT)
    for bad in (8, -9, 2**32, -(2**40)):
        with pytest.raises(RuntimeError, match="index out of range"):
            compiled(table, torch.tensor([1, bad, 2]))
    assert_like_eager(compiled, table, torch.tensor([1, 7, 0]))


@pytest.mark.parametrize("dim", [0, 1])
def test_an_index_from_a_reduction_is_checked_in_the_last_column_too(dim):
    compiled = Compiled(lambda x: x - x.gather(dim, (x > 0).sum(dim, keepdim=True)), "emulator")
    x = -torch.ones(43, 37)
    assert_like_eager(compiled, x)
    x.select(1 - dim, -1).neg_()
    with pytest.raises(RuntimeError, match="index out of range"):
        compiled(x)


def test_an_index_that_torch_vouches_for_is_clamped():
    compiled = Compiled(lambda table, ids: torch.ops.aten._unsafe_index(table, [ids]), "emulator")
    table = randn(8, 8, dtype=FLOAT)
    assert torch.equal(compiled(table, torch.tensor([1, -2, 8, -9])), table[[1, 6, 7, 0]])
    compiled.assert_all_fused()


@pytest.mark.parametrize(
    "position",
    [
        lambda ids: ids.clamp(0, 6) + 1,
        lambda ids: ids.clamp(-3, 7),
        lambda ids: ids.clamp(0, 7) + -4,
        lambda ids: (ids.clamp(0, 5) + 250).char().long(),
    ],
)
def test_a_computed_index_that_torch_vouches_for_counts_from_the_end(position):
    compiled = Compiled(lambda table, ids: torch.ops.aten._unsafe_index(table, [position(ids)]), "emulator")
    assert_identical(*run_both(compiled, randn(8, 8, dtype=FLOAT), torch.tensor([1, -2, 8, -9])))


@on_kernels
@pytest.mark.parametrize("fill", [0.0, -0.0, 1.0])
@pytest.mark.parametrize("pad", [(0, 0, 1, 2), (16, 16), (3, 13), (3, 13, 1, 1)])
def test_padding_has_exactly_its_fill(target, pad, fill):
    def fn(x, scales):
        return [F.pad(y, pad, value=fill) for y in (x, x.float(), scales.float(), F.pad(x, (5, 11)))]

    scales = torch.full((9, 32), 130, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    assert_identical(*run_both(Compiled(fn, target), randn(9, 32), scales))


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_assert():
    script = """if True:
        import torch
        from tests.conformance.judge import without_dynamo

        graphs, table = [], torch.ones(8, 8, device="cuda")
        run = without_dynamo(lambda table, ids: table[ids] * 2, "gpu", graphs)
        print("valid", run(table, torch.tensor([1, 7], device="cuda")).sum().item(), graphs[0].program.schedule.calls)
        run(table, torch.tensor([1, 2**32], device="cuda"))
        torch.cuda.synchronize()
    """
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert "valid 32.0 []" in result.stdout, result.stderr
    assert result.returncode and "device-side assert" in result.stderr and "index out of range" in result.stderr


@on_kernels
def test_a_sum_of_exponentials_under_another_shift_keeps_its_nan(target):
    x = randn(4, 40, dtype=FLOAT)
    x[1, 3] = -INF
    compiled = Compiled(lambda x: (x - x.amin(1, True)).exp().sum(1) * x.amax(1), target)
    assert compiled(x).isnan().tolist() == [False, True, False, False]
    compiled.assert_all_fused()


def test_a_weighted_loss_is_rounded_once():
    x, target, weight = randn(64, 3) * 4, torch.randint(3, (64,)), randn(3)
    loss = partial(F.nll_loss, reduction="sum")
    ours = Compiled(lambda *args: loss(*args), "evaluator")(x, target, weight)
    assert ours == loss(x.double(), target, weight.double()).half()
