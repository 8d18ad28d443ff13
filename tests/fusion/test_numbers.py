"""An integer argument that changes between calls may change sign, vanish or pass the end, with or without a guard."""

import pytest
import torch
import torch.nn.functional as F

from tests.conformance.judge import assert_like_eager, faults, observe
from tests.kernels.support import GPU, Compiled


def overwrite(x, k):
    y = x * 2
    y[:, k:] = 1
    return y


USES = {
    "triangle": lambda x, k: (x.triu(-k) + 1, x.t().tril(k) * 2, x.triu(k)),
    "pad": lambda x, k: (F.pad(x, (-k, k)) + 1, F.pad(x[:, :1], (k + 6, 5 - k)) * 2),
    "slice": lambda x, k: (x[:, k:] + 1, x[:, :-k].sum(1), x[:, k] * 2),
    "overwrite": overwrite,
    "scatter": lambda x, k: torch.select_scatter(x * 2, x[:, 0], 1, k),
    "roll": lambda x, k: x.roll(k, 1) * 2,
    "arithmetic": lambda x, k: (x * k, x > k, torch.arange(k, k + 7, device=x.device) + x),
}


@pytest.mark.parametrize(
    ("use", "target"),
    [*((use, "evaluator") for use in USES), ("triangle", "emulator"), pytest.param("triangle", "gpu", marks=GPU.marks)],
)
def test_a_number_that_changes_sign(use, target):
    compiled = Compiled(USES[use], target, dynamic=True)
    inputs = [torch.arange(1.0, 8, device=compiled.device)[None]]  # with one row, many conditions seem always to hold
    for k in (3, -2, 0, 5, -6):
        ours, eager = (observe(lambda x, fn=fn, k=k: fn(x, k), inputs) for fn in (compiled.run, compiled.fn))
        assert faults(ours, eager, eager, lambda name: 0) == [], k
    assert all(schedule.kernels for schedule in compiled.schedules)


@pytest.mark.parametrize("target", ["evaluator", "emulator"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_a_bound_outside_an_integer_type_limits_nothing(dtype, dynamic, target):
    def fn(x, low, high):
        return x.clamp(low, high), x.clamp_min(low), x.clamp_max(high), F.hardtanh(x, low, high), F.hardtanh(x)

    compiled, x = Compiled(fn, target, dynamic), torch.arange(-128, 128).to(dtype)
    for bounds in ((3, 100), (-3, 300), (-40_000, 40_000)):
        for got, want in zip(compiled(x, *bounds), fn(x.long(), *bounds), strict=True):
            assert got.dtype == dtype
            assert torch.equal(got.long(), want), bounds
    assert compiled.schedules[0].kernels


@pytest.mark.parametrize("bounds", [(300, 400), (-9, -3)])
def test_a_run_time_bound_that_excludes_a_whole_type_is_an_error(bounds):
    compiled, x = Compiled(lambda x, low, high: x.clamp(low, high) + 1, "evaluator", True), torch.arange(9).byte()
    assert compiled(x, 3, 5).tolist() == [4, 4, 4, 4, 5, 6, 6, 6, 6]
    assert not compiled.schedules[0].calls
    with pytest.raises(RuntimeError, match=r"range|overflow"):
        compiled(x, *bounds)


@pytest.mark.parametrize("target", ["emulator", GPU])
def test_a_difference_of_sizes_that_starts_at_zero(target):
    def fn(x, y):
        extra = y.shape[0] - x.shape[1] - 2
        return F.pad(x, (extra // 2, extra - extra // 2)) * y[2:], x.triu(-extra) + 1, x[:, extra:] * 2

    compiled = Compiled(fn, target, dynamic=True)
    for n in (9, 12, 6):
        assert_like_eager(compiled, torch.randn(1, 7, requires_grad=True), torch.randn(n))


@pytest.mark.parametrize("target", ["evaluator", "emulator"])
def test_a_size_formula_that_is_one_broadcasts(target):
    def fn(x, y, at):
        last = x.chunk(2)[-1]
        return last * y, last.expand(5, -1) + 1, x[at.chunk(2)[-1], at]

    compiled = Compiled(fn, target, dynamic=True)
    for columns in (16, 9):
        compiled.check([torch.randn(3, columns), torch.randn(4, columns), torch.tensor([2, 0, 1])])
    compiled.assert_all_fused()
