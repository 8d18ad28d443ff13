"""Unusual shapes, strides and addresses."""

import pytest
import torch
import torch.nn.functional as F

from fxpasses.cuda import planner
from tests.conformance.judge import assert_like_eager
from tests.kernels.programs import randn
from tests.kernels.support import GPU, Compiled

pytestmark = pytest.mark.usefixtures("seeded")
on_kernels = pytest.mark.parametrize("target", ["emulator", GPU])


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@on_kernels
def test_empty_tensors_stay_in_aten_beside_fused_work(target):
    compiled = Compiled(lambda x, y: (x.exp() * y, x.sum(0) + y.sin(), x.softmax(-1)), target)
    assert_like_eager(compiled, randn(0, 5), randn(5), fused=False)
    (schedule,) = compiled.schedules
    assert schedule.kernels and {call.reason for call in schedule.calls} == {"a tensor is empty"}


@on_kernels
def test_a_dynamic_size_that_becomes_zero_or_one(target):
    compiled = Compiled(lambda x: ((x[2:] * 2).sum(0), x[2:] + 1), target, dynamic=True)
    for rows in (6, 3, 2):
        assert_like_eager(compiled, randn(rows, 8), fused=rows > 2)


@on_kernels
def test_zero_dimensions(target):
    compiled = Compiled(lambda x, s: ((x * s).sum() + s.softmax(0), s.sum(), s.argmax()), target)
    assert_like_eager(compiled, randn(9, grad=True), randn(dtype=torch.float32, grad=True))


@on_kernels
def test_one_value_a_channel(target):
    def fn(x, w, mean, var):
        return (
            torch.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-5)[0],
            F.batch_norm(x, mean, var),
            x.var(0, False),
        )

    w, mean = randn(5, dtype=torch.float32), randn(5, dtype=torch.float32)
    assert_like_eager(Compiled(fn, target), randn(1, 5, 1, 1), w, mean, torch.rand(5) + 1)


@on_kernels
def test_stride_zero_and_overlapping_inputs(target):
    compiled = Compiled(lambda a, b: (a * b, (a + b).softmax(1), a.sum(0), b.var(1)), target)
    assert_like_eager(compiled, randn(1, 24).expand(17, 24), randn(40).unfold(0, 24, 1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_expanded_half_operand_has_no_say_in_the_layout(dynamic):
    def fn(scale, x):
        y = scale.expand_as(x) * x
        return y, y.contiguous(), y.softmax(1), torch.lerp(scale.expand_as(x), x, 0.5).contiguous()

    assert_like_eager(Compiled(fn, "evaluator", dynamic), randn(6, 1, 1, grad=True), randn(2, 6, 3, 4, nhwc=True))


def floored(a, b):
    return torch.div(a, b, rounding_mode="floor")


@pytest.mark.parametrize(
    "op", [torch.copysign, torch.floor_divide, floored, torch.xlogy, torch.logaddexp, torch.logical_and]
)
def test_the_first_operand_decides_the_layout(op):
    def fn(a, b):
        return op(a, b), op(b, a), op(a, b).contiguous(), op(a[:, :1], b[0])

    a, b = (randn(2, 6, 3, 4, nhwc=nhwc).abs() + 0.5 for nhwc in (True, False))
    assert_like_eager(Compiled(fn, "evaluator"), a, b)


def test_an_empty_expanded_operand():
    compiled = Compiled(lambda a, b: a.expand_as(b) * b, "evaluator")
    assert_like_eager(compiled, randn(1, 1), randn(0, 0), fused=False)


@on_kernels
def test_inputs_that_overlap_each_other_and_are_updated(target):
    def fn(a, b):
        a.add_(b.flip(0))
        return a * b

    compiled = Compiled(fn, target)
    ours = randn(80, dtype=torch.float32).to(compiled.device)
    eager = ours.clone()
    assert torch.equal(compiled.run(ours[:64], ours[8:72]), fn(eager[:64], eager[8:72]))
    assert torch.equal(ours, eager)
    assert compiled.schedules[0].kernels


@on_kernels
def test_an_update_from_the_same_tensor_elsewhere(target):
    def fn(x):
        x.copy_(x.t() + x.flip(0))
        return x - x.mean(0)

    assert_like_eager(Compiled(fn, target), randn(48, 48, dtype=torch.float32))


@on_kernels
def test_a_storage_offset_that_changes_between_calls(target):
    compiled = Compiled(lambda x, y: (x.mul_(2) + y).log_softmax(-1), target)
    for first, second in [(0, 0), (1, 0), (4, 7), (0, 0)]:
        x, y = (randn(6 * 64 + offset)[offset:].view(6, 64) for offset in (first, second))
        assert_like_eager(compiled, x, y)
    assert len(compiled.graphs) == 1


@on_kernels
@pytest.mark.parametrize("surplus", [3, 19, 30])
def test_shifted_bytes_at_both_ends_of_a_tensor(target, surplus, monkeypatch):
    monkeypatch.setattr(planner, "_vectors", lambda demand: [16])
    monkeypatch.setattr(planner, "_best", planner._best.__wrapped__)
    length = 200_000 + surplus
    compiled = Compiled(lambda x: F.pad(x, (3, 0)) + F.pad(x[5:], (0, 8)), target)
    assert_like_eager(compiled, torch.randint(1, 50, (length,), dtype=torch.int8))
    assert "load_vector<READ_ONLY, 32," in compiled.sources[0].code  # the two words around 16 lanes


def update_a_column(x, y):
    return x[:, 0].add_(y.sin()).view(len(x), -1)


def overwrite_all(x, y):
    return x.copy_(y.sin()[:, None]).view(len(x), -1)


def double_all(x, y):
    return x.mul_(2).view(len(x), -1)[1:], y + 1


def fill_through_a_reshape(x, y):
    pairs = x.unflatten(1, (-1, 2))
    pairs.index_fill_(0, y.argmax()[None], 2)
    return pairs[:, 0]


def update_and_split(x, y):
    x[:, 0] += y.sin()
    return x.split(len(x) - 2)[1]


def read_a_window_of_an_updated_copy(x, y):
    z = torch.slice_scatter((x * 2)[1:], y.sin()[1:, None], 1, 0, 1)
    return z.as_strided((2, 2), (1, 3), x.shape[1] + 1) * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        update_a_column,
        overwrite_all,
        double_all,
        fill_through_a_reshape,
        update_and_split,
        read_a_window_of_an_updated_copy,
    ],
)
def test_views_that_count_from_the_start_of_a_storage(fn, dynamic):
    compiled = Compiled(fn, "evaluator", dynamic)
    for offset in (0, 3):
        assert_like_eager(compiled, randn(30 + offset)[offset:].view(5, 6), randn(5), fused=False)
    assert compiled.schedules[0].kernels


@on_kernels
def test_addresses_beyond_32_bits(target):
    compiled = Compiled(lambda x: (x + 1, x.sum(0), x.flip(0).amax(1)), target)
    # Only the pages of these five rows are ever touched.
    x = torch.empty_strided((5, 64), (2**30 + 16, 1), dtype=torch.uint8, device=compiled.device)
    x.copy_(torch.randint(100, x.shape))
    assert all(map(torch.equal, compiled.run(x), compiled.fn(x)))
    compiled.assert_all_fused()


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    compiled = Compiled(lambda x: (x + 1, x.argmax(), x.view(-1, 8).amax(0)), "gpu")
    x = torch.ones(2**31 + 4096, dtype=torch.int8, device="cuda")
    x[-3] = 9
    shifted, position, columns = compiled.run(x)
    assert position.item() == x.numel() - 3 and columns.tolist() == [1, 1, 1, 1, 1, 9, 1, 1]
    assert torch.equal(shifted, x + 1)
    compiled.assert_all_fused()


@pytest.mark.parametrize(
    ("target", "width"),
    [("emulator", 2), pytest.param("gpu", 3, marks=GPU.marks), pytest.param("gpu", 72, marks=GPU.marks)],
)
def test_more_than_65535_rows_channels_and_batches(target, width):
    def fn(x):
        channels = F.batch_norm(x.t(), None, None, training=True, eps=0.1)
        return x.softmax(1), channels, x.sum(0), x.unsqueeze(2).expand(-1, -1, 2).transpose(1, 2).contiguous()

    assert_like_eager(Compiled(fn, target), randn(70_001, width))
