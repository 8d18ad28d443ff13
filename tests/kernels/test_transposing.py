"""Tensors that are contiguous along different axes."""

import pytest
import torch
import torch.nn.functional as F

from fxpasses.cuda import tile
from fxpasses.cuda.layout import SMALL_ELEMENTS
from fxpasses.cuda.limits import H100
from fxpasses.cuda.planner import choose_plan
from fxpasses.cuda.sizes import Facts
from fxpasses.fusion import crossing
from tests.kernels.programs import FLOAT, HALF, bn_parameters, bn_silu, randn
from tests.kernels.support import GPU, Compiled

pytestmark = pytest.mark.parametrize("target", ["emulator", GPU])


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(crossing, "MIN_ELEMENTS", 1000)
    monkeypatch.setattr(crossing, "MIN_REDUCED", 16)
    monkeypatch.setattr(tile, "STRIP", 3)


def reducing(compiled):
    return [[bool(region.reduced) for region in schedule.regions] for schedule in compiled.schedules]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("dtypes", [(HALF, HALF), (FLOAT, torch.int8)], ids=["halves", "mixed"])
@pytest.mark.parametrize(("rows", "columns", "offset"), [(24, 104, 0), (45, 131, 3), (203, 9, 1)])
def test_staged_operands_each_start_anywhere_in_a_word(rows, columns, offset, dtypes, dynamic, target):
    compiled = Compiled(lambda x, y, z: x + y.mT - z.mT, target, dynamic)
    count = SMALL_ELEMENTS // (rows * columns) + 1

    def whole_numbers(dtype, skipped, *shape):
        flat = torch.randint(-60, 60, [skipped + count * rows * columns], device=compiled.device).to(dtype)
        return flat[skipped:].view(count, *shape)

    x = whole_numbers(HALF, 0, rows, columns)
    y, z = (whole_numbers(dtype, offset * i, columns, rows) for i, dtype in enumerate(dtypes))
    assert torch.equal(compiled(x, y, z), x + y.mT - z.mT)
    assert "copy_vector" in compiled.sources[0].code


JOINED = {
    "a token in front": lambda x, y: torch.cat([y[:, :1], x.mT], 1),
    "side by side": lambda x, y: torch.cat([x.mT, y[..., :5], x.mT * 2], 2),
    "padded with zeros": lambda x, y: F.pad(x.mT + y, (3, 2, 9, 1)).contiguous(),
    "a triangle": lambda x, y: y + x.mT.tril(2),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("rows", "columns"), [(48, 104), (45, 131)])
@pytest.mark.parametrize("name", JOINED)
def test_a_masked_operand_is_staged_too(name, rows, columns, dynamic, target):
    compiled, count = Compiled(JOINED[name], target, dynamic), SMALL_ELEMENTS // (rows * columns) + 1
    x, y = randn(count, columns, rows), randn(count, rows, columns)
    assert torch.equal(compiled(x, y).cpu(), JOINED[name](x, y))
    assert "await_copies" in compiled.sources[0].code


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_reduction_reads_a_transposed_copy(target, dynamic):
    compiled = Compiled(lambda x, y, z: (x * y.mT + z).softmax(-1), target, dynamic)
    compiled.check([randn(3, 37, 50), randn(3, 50, 37), randn(3, 37, 50)])
    assert reducing(compiled) == [[False, True]]


def test_a_reduction_turns_to_the_direction_of_most_of_its_tensors(target):
    compiled = Compiled(lambda x, y, z, w: (x * y.mT * z.mT * w.mT).softmax(1), target)
    compiled.check([randn(3, 37, 50), *(randn(3, 50, 37) for _ in range(3))])
    assert reducing(compiled) == [[False, True, False]]


def test_an_update_in_place_goes_through_a_copy(target):
    compiled = Compiled(lambda x, y, z: x.mT.copy_(F.normalize(y * z, dim=-1)).sum(), target)
    compiled.check([randn(3, 50, 37), randn(3, 37, 50), randn(3, 37, 50)])
    compiled.assert_all_fused()
    assert any(region.stores[0].in_place and not region.reduced for region in compiled.schedules[0].regions)


def test_batch_norm_of_a_transposed_sequence(target):
    x = randn(5, 61, 19, dtype=torch.bfloat16).mT.requires_grad_()
    compiled = Compiled(bn_silu, target)
    compiled.check([x, *bn_parameters(19, grad=True)])
    compiled.assert_all_fused()
    plans = [choose_plan(r, Facts(), H100) for schedule in compiled.schedules for r in schedule.regions if r.reduced]
    assert [demand.crossed for _, demand, _ in plans] == [0, 0]
