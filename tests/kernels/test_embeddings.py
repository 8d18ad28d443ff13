"""An embedding's gradient, for tokens that are rare, frequent or absent."""

import pytest
import torch
import torch.nn.functional as F

from fxpasses.fusion.rules.embeddings import sum_ranges
from tests.kernels.programs import randn
from tests.kernels.support import GPU, Compiled

TARGETS = ["evaluator", "emulator", GPU]


def skewed(vocabulary, *shape):
    """The first token fills several chunks, and the last is there too."""
    tokens = (torch.rand(shape) ** 6 * vocabulary).long()
    tokens.view(-1)[::7] = vocabulary - 1
    return tokens


def assert_only_the_sort_is_atens(compiled):
    calls = {call.node.target for schedule in compiled.schedules for call in schedule.calls}
    names = {target.__name__.partition(".")[0] for target in calls}
    assert "sort" in names
    assert names <= {"sort", "searchsorted", "getitem", "mm"}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((300, 64), torch.bfloat16, {}),
        ((300, 37), torch.float16, {"padding_idx": 0}),
        ((90, 3), torch.float32, {"scale_grad_by_freq": True, "padding_idx": -1}),
        ((9, 8), torch.float64, {}),
        ((65_535, 1), torch.float32, {}),
        ((65_536, 2), torch.float32, {}),
    ],
)
def test_gradient(shape, dtype, settings, target):
    torch.manual_seed(0)
    compiled = Compiled(lambda table, tokens: F.embedding(tokens, table, **settings).tanh(), target)
    inputs = [
        randn(*shape, dtype=dtype, grad=True),
        skewed(shape[0], 7, 101).to(torch.int32 if settings else torch.int64),
    ]
    first, second = compiled.check(inputs), compiled.check(inputs)
    assert torch.equal(first["gradient 0"], second["gradient 0"])
    assert_only_the_sort_is_atens(compiled)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "settings"), [(1, {}), (2, {"padding_idx": 0}), (8, {"scale_grad_by_freq": True})])
def test_a_table_of_a_few_rows_needs_no_sort(rows, settings, target):
    torch.manual_seed(0)
    compiled = Compiled(lambda table, tokens: F.embedding(tokens, table, **settings).tanh(), target)
    compiled.check([randn(rows, 24, dtype=torch.float32, grad=True), skewed(rows, 7, 101)])
    compiled.assert_all_fused()


LOOKUPS = {
    "tied": lambda table, tokens: F.embedding(tokens, table) @ table.t(),
    "transposed": lambda table, tokens: F.embedding(tokens, table.t() * 2),
    "sliced": lambda table, tokens: F.embedding(tokens, table[:, 3:30]) * 2,
    "normalised": lambda table, tokens: F.embedding(tokens, F.layer_norm(table, (40,))),
    "summed": lambda table, tokens: F.embedding(tokens, table).sum(0),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LOOKUPS)
def test_gradient_fused_with_its_neighbours(name, target):
    torch.manual_seed(0)
    compiled = Compiled(LOOKUPS[name], target)
    compiled.check([randn(48, 40, dtype=torch.float32, grad=True), skewed(40, 600)])
    assert_only_the_sort_is_atens(compiled)


@pytest.mark.parametrize("target", TARGETS)
def test_one_graph_serves_every_number_of_tokens(target):
    torch.manual_seed(0)
    compiled = Compiled(lambda table, tokens: F.embedding(tokens, table) * 2, target, dynamic=True)
    for shape in ((5, 130), (2, 3), (4, 16), (3, 700)):
        compiled.check([randn(50, 24, dtype=torch.float32, grad=True), skewed(50, *shape)])
    assert len(compiled.graphs) == 2
    assert_only_the_sort_is_atens(compiled)


def test_infinities_stay_with_their_token_under_a_mask():
    def fn(grad, tokens):
        return F.pad(torch.ops.aten.embedding_dense_backward(grad, tokens, 41, -1, False), (2, 3, 4, 1))

    torch.manual_seed(0)
    compiled, grad, tokens = Compiled(fn, "emulator"), torch.randn(700, 22), skewed(41, 700)
    grad[0, 1], grad[5, 2], grad[699, 3] = torch.nan, torch.inf, -torch.inf
    torch.testing.assert_close(compiled(grad, tokens), fn(grad, tokens), equal_nan=True, atol=1e-4, rtol=1e-4)
    assert_only_the_sort_is_atens(compiled)


@pytest.mark.parametrize("math", ["native", "half"])
def test_math_modes(math):
    compiled = Compiled(lambda table, tokens: F.embedding(tokens, table) * 2, "emulator", math=math)
    table, tokens = randn(9, 8, grad=True), torch.arange(900) // 100
    (gradient,) = torch.autograd.grad(compiled(table, tokens).sum(), table)
    assert torch.equal(gradient, torch.full_like(table, 200))
    assert_only_the_sort_is_atens(compiled)


def test_the_operator_runs_unfused_too():
    rows, ranges = torch.arange(12.0).view(6, 2).half(), torch.tensor([[1, 6, 0], [3, 0, 2]])
    sums = sum_ranges(rows, *ranges, torch.float32)
    assert (sums.dtype, sums.tolist()) == (torch.float32, [[12, 15], [0, 0], [2, 4]])
