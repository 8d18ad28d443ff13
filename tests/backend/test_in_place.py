"""Partial updates write only their part, and no reader can tell."""

import copy

import pytest
import torch
from torch import nn

from fxpasses.rewrites import in_place

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(in_place, "MIN_ELEMENTS", 0)


def run_both(place, fn, steps=1, **settings):
    """Checks the results and the cache, and gives the operators that ran in ATen."""
    compiled = place.compile(fn, fullgraph=True, **settings)
    ours = place.randn(2, 16, 8)
    eager = ours.clone()
    for step in range(steps):
        new, at = place.randn(2, 2, 8), torch.tensor([3 + step, 9], device=place.device)
        torch.testing.assert_close((compiled(ours, new, at), ours), (fn(eager, new, at), eager))
    return [call.node.target for graph in place.graphs if graph.program for call in graph.program.schedule.calls]


def by_index(cache, new, at):
    cache[:, at] = new.sin()
    return cache.sum(1)


def by_slice(cache, new, at):
    cache[:, 4:6] = new
    return cache.sum(1)


def in_one_layer(cache, new, at):
    cache[1].index_copy_(0, at, new[0] * 2)
    return cache[1].sum(0)


def by_slot(cache, new, at):
    before = cache.sum(0)
    cache.view(-1, 8)[at] = new[0]
    cache.view(4, -1)[1] = new[0, 0, 0]
    return before + cache


def twice_between_reads(cache, new, at):
    before = cache * 2
    cache[0, 2:4] += new[1]
    between = cache[0] + 1
    cache.index_add_(1, at, new)
    return before + between + cache


def returns_the_cache(cache, new, at):
    cache[:, at] = new
    return cache, cache[1], new + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [by_index, by_slice, in_one_layer, by_slot, twice_between_reads, returns_the_cache])
def test_a_cache_is_written_in_place(place, fn, dynamic):
    calls = run_both(place, fn, dynamic=dynamic)
    place.assert_fused("inference")
    assert all(op._schema.is_mutable for op in calls)
    stores = [store for g in place.graphs if g.program for r in g.program.schedule.regions for store in r.stores]
    assert not any(store.in_place for store in stores)


def keeps_the_old_cache(cache, new, at):
    updated = cache.index_copy(1, at, new)
    difference = updated - cache
    cache.copy_(updated)
    return difference


def returns_the_new_value(cache, new, at):
    updated = cache.index_copy(1, at, new)
    cache.copy_(updated)
    return updated


def returns_a_value_between_updates(cache, new, at):
    cache[:, at] = new
    between = cache.clone()
    cache.index_add_(1, at, new)
    return between


def reads_itself(cache, new, at):
    cache.copy_(cache.slice_scatter(cache[:, 1:3], 1, 2, 4))
    return new + 1


def reuses_a_temporary(cache, new, at):
    doubled = cache * 2
    return doubled.index_add(1, at, new) + doubled


def updates_a_copy_of_the_updated(cache, new, at):
    cache.index_copy_(1, at, new)
    return cache.index_add(1, at, new)


@pytest.mark.parametrize(
    "fn",
    [
        keeps_the_old_cache,
        returns_the_new_value,
        returns_a_value_between_updates,
        reads_itself,
        reuses_a_temporary,
        updates_a_copy_of_the_updated,
    ],
)
def test_a_value_that_is_still_needed_is_kept(place, fn):
    run_both(place, fn, steps=2)
    assert len(place.graphs) == 1


def test_a_temporary_is_not_copied(emulator):
    calls = run_both(emulator, lambda cache, new, at: (cache * 2).index_add(1, at, new).index_fill(1, at[:1], 3))
    assert calls == [aten.index_add_.default, aten.index_fill_.int_Scalar]


@pytest.mark.parametrize("fn", [by_index, by_slice])
def test_a_replayed_graph_writes_the_callers_cache(gpu, fn):
    run_both(gpu, fn, steps=4, options={"cuda_graphs": True})
    gpu.assert_fused("inference")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_an_optimisers_step_fuses(place, kind):
    eager = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).to(place.device)
    ours = copy.deepcopy(eager)
    settings = {} if kind is torch.optim.AdamW else {"momentum": 0.9}
    optimisers = [kind(model.parameters(), lr=0.01, foreach=True, **settings) for model in (ours, eager)]
    steps = place.compile(optimisers[0].step), optimisers[1].step
    for _ in range(3):
        for a, b in zip(ours.parameters(), eager.parameters(), strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for step in steps:
            step()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    place.assert_fused("inference")
    if program := place.graphs[-1].program:
        assert not program.schedule.calls and len(program.schedule.kernels) <= 2


def test_a_value_between_updates_that_backward_needs(place):
    def fn(cache, w, at):
        cache.index_fill_(0, at, 2)
        product = cache.clone() @ w
        cache.index_fill_(0, at, 3)
        return product

    caches, w = [place.randn(6, 8).fill_(1) for _ in range(2)], place.randn(8, 4, grad=True)
    at = torch.tensor([1], device=place.device)
    results = [run(cache, w, at).square().sum() for run, cache in zip((place.compile(fn), fn), caches, strict=True)]
    torch.testing.assert_close(*(torch.autograd.grad(result, w) for result in results))
    torch.testing.assert_close(*caches)
