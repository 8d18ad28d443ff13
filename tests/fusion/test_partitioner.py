"""What the partitioner may merge and move, on graphs that keep their mutations."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.cuda import compile_graph
from fxpasses.fusion import Kernel
from fxpasses.fusion.evaluator import Evaluator
from fxpasses.fusion.ir import val
from fxpasses.options import Options
from fxpasses.passes.values import size_hint
from fxpasses.pipeline.compiler import Compiler


def schedule_of(fn, *inputs):
    """After checking the results, the inputs afterwards, and which of them share memory."""
    program = compile_graph(make_fx(fn, tracing_mode="fake")(*inputs), Evaluator())
    ours, eager = ([x.clone() for x in inputs] for _ in range(2))
    ours, eager = [*program(list(ours)), *ours], [*fn(*eager), *eager]
    torch.testing.assert_close(ours, eager)
    assert sharing(ours) == sharing(eager)
    return program.schedule


def sharing(tensors):
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return list(map(storages.index, storages))


def squares(count):
    torch.manual_seed(0)
    return list(torch.randn(count, 6, 6).clone().unbind())


def test_a_merge_around_an_aten_call_would_be_a_cycle():
    def fn(x):
        y = x.sin()
        return (y.cumsum(0) + y,)

    assert [isinstance(step, Kernel) for step in schedule_of(fn, *squares(1)).steps] == [True, False, True]


def test_an_unrelated_aten_call_does_not_part_two_readers():
    schedule = schedule_of(lambda x, y: (x.sum(1), y.cumsum(0), x.amax(1)), *squares(2))
    assert len(schedule.regions) == 1


def test_what_another_thread_computes_is_read_in_a_later_kernel():
    def fn(x):
        y = x - x.mean(1, keepdim=True)
        return y, y.mean(1) + y

    assert len(schedule_of(fn, *squares(1)).kernels) == 2


def read_before_a_mutation(x, y):
    before = x * 2
    x.add_(y)
    return (before + x,)


def a_view_sees_a_mutation(x, y):
    t = x + y
    row = t[0]
    t.mul_(3)
    return row * 1, t


def an_intermediate_is_written_through_a_view(x, y):
    t = x.exp()
    early = t.sum(0)
    t[1:].copy_(y[1:])
    return early, t.sum(0)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return (x + y,)


def copy_of_its_own_transpose(x, y):
    x.copy_(x.t().clone())
    return (y + 1,)


def old_value_is_returned(x, y):
    old = x.clone()
    x.copy_(y * 2)
    return old, x[0]


def returned_views_and_copies(x, y):
    t = x + y
    return t, t.t(), t.clone(), x[1], x.clone()


def two_copies_read_each_others_targets(x, y):
    first, second = y.t() + 1, x.sum(0) + y
    x.copy_(first)
    y.copy_(second)
    return (second,)


@pytest.mark.parametrize(
    "fn",
    [
        read_before_a_mutation,
        a_view_sees_a_mutation,
        an_intermediate_is_written_through_a_view,
        swap,
        copy_of_its_own_transpose,
        old_value_is_returned,
        returned_views_and_copies,
        two_copies_read_each_others_targets,
    ],
)
def test_mutation_and_aliasing(fn):
    assert schedule_of(fn, *squares(2)).kernels


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.tanh() * b.t(),
    lambda a, b: a.t(),
    lambda a, b: a - b.mean(0),
    lambda a, b: a - b.amax(1, keepdim=True),
    lambda a, b: a.flip(0),
    lambda a, b: a.cumsum(0) / 6,
    lambda a, b: a.clone(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.copy_(b.sin()),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_run_in_an_order_that_keeps_their_meaning(seed):
    def fn(*inputs):
        chance, values = random.Random(seed), list(inputs)
        for _ in range(14):
            values.append(chance.choice(OPERATIONS)(*chance.choices(values, k=2)))
        results = [values[-1] + 1, *chance.sample(values, 3)]
        inputs[0].copy_(chance.choice(values) * 2)
        return results

    assert schedule_of(fn, *squares(3)).kernels


class Unlaunched:
    """A target beside which the CPU is the host."""

    device_type = "meta"

    def launchers(self, schedule):
        def allocate(kernel, *args):
            return [torch.empty(list(map(size_hint, val(x).shape)), device="meta") for x in kernel.outputs]

        return [partial(allocate, kernel) for kernel in schedule.kernels]


@pytest.mark.parametrize("width", [12, 14], ids=["square", "oblong"])
def test_dynamic_sizes_do_not_split_a_group_norm(width):
    """Torch traces a square's side as n**2 // n, and the reciprocal of a size as arithmetic on the CPU."""
    torch.compiler.reset()
    graphs, shapes = [], [(8, 40, 12, width), (40,), (40,)]
    backend = Compiler(Options(), Unlaunched(), graphs.append)
    compiled = torch.compile(lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), backend=backend, dynamic=True)
    compiled(*(torch.empty(shape, device="meta", requires_grad=True) for shape in shapes))
    assert [len(graph.program.schedule.kernels) for graph in graphs] == [1, 2]
