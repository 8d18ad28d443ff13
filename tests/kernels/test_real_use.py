"""Repeated calls, concurrent calls, and calls that fail."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from fxpasses.cuda.plan import Team
from tests.conformance.judge import assert_like_eager
from tests.kernels.programs import randn
from tests.kernels.support import GPU, Compiled


def norms(nchw, nhwc):
    """On a GPU its kernels combine across blocks, where an order could vary or a barrier hang."""
    first, second = (F.silu(F.batch_norm(x, None, None, training=True)) for x in (nchw, nhwc))
    return first, second, nchw.sum(dtype=torch.float32)


def inputs_of_norms(device, scale):
    return [randn(8 * scale, 8 * scale, 14, 14, nhwc=nhwc).to(device).requires_grad_() for nhwc in (False, True)]


def step(compiled, inputs):
    outputs = compiled.run(*inputs)
    return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, inputs, outputs))]


@pytest.mark.parametrize(
    ("target", "scale", "repeats"), [("emulator", 1, 2), pytest.param("gpu", 12, 50, marks=GPU.marks)]
)
def test_results_repeat_bit_for_bit(target, scale, repeats):
    compiled = Compiled(norms, target)
    inputs = inputs_of_norms(compiled.device, scale)
    first = step(compiled, inputs)
    assert all(all(map(torch.equal, first, step(compiled, inputs))) for _ in range(repeats))
    assert all(map(torch.equal, first, step(Compiled(norms, target), inputs)))
    compiled.assert_all_fused()


@pytest.mark.gpu
def test_threads_on_two_streams_beside_a_long_kernel():
    compiled = Compiled(norms, "gpu")
    inputs = [inputs_of_norms("cuda", 12) for _ in range(4)]
    expected = [step(compiled, each) for each in inputs]
    assert any(plan.team is not Team.NONE for source in compiled.sources for plan in source.plans)
    torch.cuda.synchronize()
    *streams, busy = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(busy):
        torch.cuda._sleep(1 << 30)

    def work(number):
        with torch.cuda.stream(streams[number % 2]):
            results = [step(compiled, inputs[number]) for _ in range(20)]
            return all(all(map(torch.equal, result, expected[number])) for result in results)

    # Under `dynamic=False` torch switches this off around each call, and threads that overlap can leave it off.
    with torch._dynamo.config.patch(automatic_dynamic_shapes=True), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    torch.cuda.synchronize()
    assert len(compiled.graphs) == 2
    compiled.assert_all_fused()


@pytest.mark.parametrize(("target", "steps"), [("evaluator", 1000), pytest.param("gpu", 10_000, marks=GPU.marks)])
def test_many_steps_leak_no_memory(target, steps):
    compiled = Compiled(lambda x: (F.silu(F.batch_norm(x, None, None, training=True)),), target)
    inputs = [randn(16, 8, 4, 4).to(compiled.device).requires_grad_()]

    def in_use(after):
        for _ in range(after):
            step(compiled, inputs)
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if target == "gpu" else 0

    in_use(after=200)
    (objects, device), (objects_later, device_later) = in_use(after=50), in_use(after=steps)
    assert objects_later - objects < steps // 2 and device_later <= device
    compiled.assert_all_fused()


@pytest.mark.gpu
def test_the_call_after_running_out_of_memory_works():
    compiled = Compiled(lambda a, b: (a.softmax(0)[:, None] * b).sin(), "gpu", dynamic=True)
    assert_like_eager(compiled, randn(30), randn(40))
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        compiled(randn(1 << 20), randn(1 << 21))
    gc.collect()
    assert torch.cuda.memory_allocated() <= before
    assert_like_eager(compiled, randn(50), randn(40))


@pytest.mark.gpu
def test_each_kernel_waits_for_the_one_before_it():
    """A kernel may be launched before then. Each of these reads first what the last one wrote last."""
    compiled, x = Compiled(lambda x: x.flip(0) + 1, "gpu"), torch.zeros(1 << 20, device="cuda")

    def chain(x):
        for _ in range(200):
            x = compiled.run(x)
        return x

    assert chain(x).eq(200).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(x)
    graph.replay()
    assert result.eq(200).all()
    compiled.assert_all_fused()
