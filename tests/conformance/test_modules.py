"""torch's module database through the backend, in training and in evaluation."""

import pytest
import torch

from tests.conformance import exclusions
from tests.conformance.databases import DEVICES, check_entry, in_both_layouts, modules, parametrize_search
from tests.conformance.samples import Sample

QUICK = ["nn.BatchNorm2d", "nn.InstanceNorm1d", "nn.RMSNorm", "nn.CrossEntropyLoss"]


def sample_of(info, given, training, device, dtype, strided):
    module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
    state = module.to(device, dtype).train(training).state_dict(keep_vars=True)

    def call(state, args, kwargs):
        return torch.func.functional_call(module, state, args, kwargs)

    sample = Sample.of(call, (dict(state), given.forward_input.args, given.forward_input.kwargs), dtype, strided)
    sample.description = f"{module}, training={training}, {sample.description}"
    return sample


def check(name, target, search, most=None):
    info, device = modules()[name], DEVICES[target]

    def of_type(dtype, chance):
        given = [
            (each, training)
            for training in ((True, False) if info.train_and_eval_differ else (True,))
            for each in info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=training)
        ]
        for (each, training), strided in in_both_layouts(given, dtype, chance):
            yield sample_of(info, each, training, device, dtype, strided)

    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    check_entry(name, of_type, dtypes, exclusions.MODULES.get(name), target, search, most)


@pytest.mark.parametrize("target", ["evaluator"])
@pytest.mark.parametrize("name", QUICK)
def test_a_few_module_samples(name, target, search):
    check(name, target, search, most=4)
    assert search.counts["fused"]


def pytest_generate_tests(metafunc):
    parametrize_search(metafunc, modules)


@pytest.mark.search
def test_module_database(name, target, search):
    check(name, target, search)
