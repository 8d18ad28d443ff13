"""CUDA graph replay. Without a GPU, a stand-in for capture reruns the program on the recorded addresses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.pipeline import compiler, replay
from tests.backend.support import kernel_names, small_network

GRAPHS = {"cuda_graphs": True}


def at_address(tensor):
    """Like a CUDA graph, it knows where a tensor lies and does not keep it alive."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


def capture_on_cpu(program, args, device):
    addresses = [*map(at_address, args)]
    before = [(a.untyped_storage(), a.untyped_storage().clone()) for a in addresses if isinstance(a, torch.Tensor)]
    outputs = list(program(args))
    for storage, content in before:  # capture runs nothing
        storage.copy_(content)
    places = [*map(at_address, outputs)]

    def run():
        for place, result in zip(places, program(list(addresses)), strict=True):
            if isinstance(place, torch.Tensor) and place.data_ptr() != result.data_ptr():
                place.copy_(result)

    return run, outputs


@pytest.fixture
def replaying(fusing, monkeypatch):
    """A place that counts its captures and replays."""
    capture = replay.capture
    if fusing.name != "gpu":
        capture = capture_on_cpu
        monkeypatch.setattr(compiler, "why_not_replayable", lambda gm: None)
        monkeypatch.setattr(replay, "current_stream", lambda device: 0)
    fusing.captures = fusing.replays = 0

    def counted(*args):
        run, outputs = capture(*args)
        fusing.captures += 1

        def counted_run():
            fusing.replays += 1
            run()

        return counted_run, outputs

    monkeypatch.setattr(replay, "capture", counted)
    return fusing


def test_held_results_are_never_overwritten(replaying):
    def fn(x):
        y = (x * 2).tanh()
        return y.sum(0), y, y[1:].t(), x[1]

    compiled = replaying.compile(fn, GRAPHS)
    inputs = [replaying.randn(4, 8) for _ in range(5)]
    results = [compiled(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, fn(x), check_stride=True)
        assert result[2].data_ptr() == result[1][1:].data_ptr()
        assert result[3].data_ptr() == x[1].data_ptr()
    assert (replaying.captures, replaying.replays) == (1, 4)
    replaying.assert_fused("inference")


@pytest.mark.parametrize("route", ["direct", "dynamic", "hooks"])
@pytest.mark.parametrize("forwards", [1, 2])
def test_training_with_accumulated_gradients(replaying, forwards, route):
    """With two forwards before one backward, the second must not overwrite what the first saved."""
    model = small_network().to(replaying.device)
    reference = copy.deepcopy(model)
    compiled = replaying.compile(model, GRAPHS, dynamic=route == "dynamic")

    def with_hooks(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return compiled(x)

    runs = with_hooks if route == "hooks" else compiled, reference
    optimizers = [torch.optim.SGD(m.parameters(), 0.05) for m in (model, reference)]
    losses = [], []
    for index in range(8):
        batches = [replaying.randn(32, 8) for _ in range(forwards)]
        before = replaying.replays
        for run, optimizer, history in zip(runs, optimizers, losses, strict=True):
            history.append(sum(run(x).square().mean() for x in batches))
            history[-1].backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert replaying.replays - before == 2 * forwards
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)
    replaying.assert_fused("forward", "backward")


def test_a_replaced_parameter_is_noticed(replaying):
    model, x = small_network().to(replaying.device).eval(), replaying.randn(32, 8)
    with torch.no_grad():
        fused = replaying.fuse(torch.fx.symbolic_trace(model), (x,), **GRAPHS)
        for _ in range(2):
            for _ in range(3):
                torch.testing.assert_close(fused(x), model(x))
            model[0].weight.data = torch.randn_like(model[0].weight)
    assert (replaying.captures, replaying.replays) == (2, 4)


def test_an_input_changed_in_place_is_changed_once_a_call(replaying):
    compiled, total = replaying.compile(lambda t, x: t.add_(x) * 2, GRAPHS), torch.zeros(8, device=replaying.device)
    for count in range(1, 5):
        assert compiled(total, torch.ones_like(total)).tolist() == [2.0 * count] * 8
    assert replaying.replays == 3


def test_shapes_past_the_limit_still_run(replaying, monkeypatch):
    monkeypatch.setattr(replay, "MAX_RECORDINGS", 2)
    compiled = replaying.compile(lambda x: (x + 1).sum(1), GRAPHS, dynamic=True)
    with pytest.warns(UserWarning, match="has 2 CUDA graph recordings"):
        for rows in (3, 4, 5) * 3:
            x = replaying.randn(rows, 8)
            torch.testing.assert_close(compiled(x), (x + 1).sum(1))
    assert (replaying.captures, replaying.replays) == (2, 4)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.nonzero(), "nonzero.default needs the host"),
        (lambda x: x.index_put((x > 0,), x[0, 0]), "index_put.default needs the host"),
        (lambda x: torch.linalg.inv(x), "linalg_inv_ex.default needs the host"),
        (lambda x: x.norm() + 1, "not on one CUDA device"),
    ],
)
def test_graphs_that_cannot_be_captured_say_why(fn, reason):
    assert reason in replay.why_not_replayable(make_fx(fn, tracing_mode="symbolic")(torch.eye(3)))


def test_a_graph_that_cannot_be_captured_warns_and_runs(fusing):
    x = fusing.randn(8)
    with pytest.warns(UserWarning, match="runs without CUDA graphs because its tensors are on"):
        torch.testing.assert_close(fusing.compile(lambda t: (t * 2).cpu() + 1, GRAPHS)(x), (x * 2).cpu() + 1)


@pytest.mark.gpu
def test_reduce_overhead_draws_fresh_dropout_masks():
    compiled = torch.compile(lambda x: F.dropout(x, 0.5), backend="fxpasses", mode="reduce-overhead")
    x = torch.ones(4096, device="cuda")
    masks = [compiled(x) for _ in range(5)]
    assert len({tuple(mask.tolist()) for mask in masks}) == 5
    assert all(0.9 < mask.mean() < 1.1 for mask in masks)
    assert any(name.startswith("fxp_") for name in kernel_names(lambda: compiled(x)))


@pytest.mark.parametrize("options", [{}, GRAPHS])
def test_the_users_own_capture(gpu, options):
    model = small_network().cuda()
    reference, compiled, x = copy.deepcopy(model), gpu.compile(model, options), gpu.randn(32, 8)

    def train(run):
        return torch.autograd.grad(run(x).square().mean(), list(run.parameters()))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            train(compiled)
    with torch.cuda.graph(graph, stream=stream):
        gradients = train(compiled)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(gradients, train(reference), rtol=1e-4, atol=1e-4)
    gpu.assert_fused("forward", "backward")


def test_a_graph_that_would_copy_more_than_it_saves_runs_plainly(replaying, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_COPIED_BYTES", 4096)
    compiled = replaying.compile(lambda x, w: (x * w).tanh().sum(), GRAPHS, dynamic=False)
    w = replaying.randn(8).requires_grad_()
    for rows, replays in [(256, False), (4, True)]:
        for _ in range(4):
            x = replaying.randn(rows, 8)
            ours, eager = (torch.autograd.grad(y, w) for y in (compiled(x, w), (x * w).tanh().sum()))
            torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
        assert (replaying.captures > 0) == replays
