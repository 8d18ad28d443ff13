"""torch's OpInfo database through the backend."""

from dataclasses import replace

import pytest

from tests.conformance import exclusions
from tests.conformance.databases import DEVICES, check_entry, in_both_layouts, operators, parametrize_search
from tests.conformance.judge import tensors_in
from tests.conformance.samples import Sample

QUICK = """add div.floor_rounding pow clamp where to nn.functional.gelu sum var_mean argmax softmax logsumexp
    nn.functional.batch_norm nn.functional.layer_norm nn.functional.group_norm nn.functional.cross_entropy
    nn.functional.max_pool2d cat constant_pad_nd gather"""


def is_extreme(given):
    tensors = tensors_in((given.input, given.args))
    magnitudes = (x.double().abs() for x in tensors)
    small = all(0 < x.numel() <= 20_000 for x in tensors)
    return small and any(((x < 0.01) | ~(x < 100)).sum() * 8 > x.numel() for x in magnitudes)


def check(name, target, search, most=None, symbolic=False, extreme=False):
    op, device = operators()[name], DEVICES[target]

    def of_type(dtype, chance):
        grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device) and dtype.is_floating_point
        if extreme:
            given = filter(is_extreme, op.reference_inputs(device, dtype))
        else:
            given = op.sample_inputs(device, dtype, requires_grad=grad)
        for each, strided in in_both_layouts(given, dtype, chance):
            arguments = (each.input, *each.args), each.kwargs
            sample = Sample.of(lambda args, kwargs: op.op(*args, **kwargs), arguments, dtype, strided)
            yield replace(sample, symbolic=symbolic, elementwise=extreme)

    reason = exclusions.OPERATORS.get(name) or exclusions.OPERATORS.get(op.name)
    check_entry(name, of_type, op.supported_dtypes(device), reason, target, search, most)


@pytest.mark.parametrize("target", ["evaluator"])
@pytest.mark.parametrize("name", QUICK.split())
def test_a_few_samples(name, target, search):
    check(name, target, search, most=6)
    assert search.counts["fused"]


@pytest.mark.parametrize("target", ["evaluator"])
@pytest.mark.parametrize("name", ["nn.functional.mse_loss", "nn.functional.huber_loss", "flip"])
def test_a_few_symbolic_sizes(name, target, search):
    check(name, target, search, most=3, symbolic=True)
    assert search.counts["fused"]


def elementwise():
    return [name for name, op in operators().items() if type(op).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")]


def pytest_generate_tests(metafunc):
    parametrize_search(metafunc, elementwise if metafunc.function is test_extreme_values else operators)


@pytest.mark.search
def test_operator_database(name, target, search):
    check(name, target, search)


@pytest.mark.search
def test_symbolic_sizes(name, target, search):
    check(name, target, search, symbolic=True)


@pytest.mark.search
def test_extreme_values(name, target, search):
    """The reference inputs of the elementwise operators: tiny, huge, infinite and NaN."""
    check(name, target, search, extreme=True)
