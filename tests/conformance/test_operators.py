"""torch's OpInfo database through the backend."""

import pytest

from tests.conformance import exclusions
from tests.conformance.databases import DEVICES, check_entry, in_both_layouts, operators, parametrize_search
from tests.conformance.samples import Sample

QUICK = """add div.floor_rounding pow clamp where to nn.functional.gelu sum var_mean argmax softmax logsumexp
    nn.functional.batch_norm nn.functional.layer_norm nn.functional.group_norm nn.functional.cross_entropy
    nn.functional.max_pool2d cat constant_pad_nd gather"""


def check(name, target, search, most=None):
    op, device = operators()[name], DEVICES[target]

    def of_type(dtype, chance):
        grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device) and dtype.is_floating_point
        given = [each for each in op.sample_inputs(device, dtype, requires_grad=grad)]  # noqa: C416
        for each, strided in in_both_layouts(given, dtype, chance):
            arguments = (each.input, *each.args), each.kwargs
            yield Sample.of(lambda args, kwargs: op.op(*args, **kwargs), arguments, dtype, strided)

    reason = exclusions.OPERATORS.get(name) or exclusions.OPERATORS.get(op.name)
    check_entry(name, of_type, op.supported_dtypes(device), reason, target, search, most)


@pytest.mark.parametrize("target", ["evaluator"])
@pytest.mark.parametrize("name", QUICK.split())
def test_a_few_samples(name, target, search):
    check(name, target, search, most=6)
    assert search.counts["fused"]


def pytest_generate_tests(metafunc):
    parametrize_search(metafunc, operators)


@pytest.mark.search
def test_operator(name, target, search):
    check(name, target, search)
