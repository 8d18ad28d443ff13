"""torch's test databases, imported only when they are needed: that takes seconds, and freezes torch.backends' flags."""

import itertools
import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.conformance import exclusions
from tests.conformance.samples import Sample, is_ours, run_samples
from tests.kernels.support import GPU

DEVICES = {"evaluator": "cpu", "emulator": "cpu", "gpu": "cuda"}
SEARCH_TARGETS = ["evaluator", "emulator", GPU]
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
OTHERS = (torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)


def _thaw():
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    _thaw()
    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


@cache
def modules():
    from torch.testing._internal.common_modules import module_db

    _thaw()
    return {info.name: info for info in module_db}


def parametrize_search(metafunc, database):
    if metafunc.definition.get_closest_marker("search"):
        names = list(database()) if metafunc.config.getoption("search") else [pytest.param(None, id="all")]
        random.Random(metafunc.config.getoption("search_seed")).shuffle(names)  # a short search may not reach them all
        metafunc.parametrize("name", names)
        metafunc.parametrize("target", SEARCH_TARGETS)


def in_both_layouts(given, dtype, chance):
    cases = list(itertools.product(given, (False, True) if dtype in FLOATS else (False,)))
    return chance.sample(cases, len(cases))


def _in_turns(of_type, dtypes, chance):
    """Every sample, in an order such that any few cover several types."""
    floats, others = ([of_type(dtype, chance) for dtype in group if dtype in dtypes] for group in (FLOATS, OTHERS))
    chance.shuffle(others)
    rounds = itertools.zip_longest(*floats, *others[:3], *floats, *others[3:])
    return filter(None, itertools.chain.from_iterable(rounds))


def check_entry(name, of_type, dtypes, exclusion, target, search, most):
    """An entry is ours if, for one of its first samples, each ATen operator that it calls is."""
    if exclusion:
        search.counts.update(["entries excluded", f"excluded: {name}, as {exclusion}"])
        return
    dtypes = set(dtypes) - {exclusions.DTYPES.get(name)}
    samples = _in_turns(of_type, dtypes, random.Random(f"{search.seed} {name}"))
    mistraced = target != "gpu" and name in exclusions.STRIDES_ON_CPU
    samples = (
        replace(sample, mistraced=mistraced, chained=name in exclusions.CHAINS)
        for sample in samples
        if not (target == "gpu" and exclusions.eager_is_wrong_on_cuda(name, sample.traits))
    )
    first = list(itertools.islice(samples, 3))
    if not any(used and all(map(is_ours, used)) for used in map(Sample.operators, first)):
        search.counts.update(["entries that we leave alone", f"left alone: {name}"])
        return
    search.counts["entries"] += 1
    failures = run_samples(itertools.chain(first, samples), target, search, most)
    assert not failures, "\n".join(failures[:8])
