"""NVRTC, its disk cache, and how many kernels a program takes. NVRTC needs no GPU."""

import multiprocessing
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.cuda import nvrtc, source
from fxpasses.cuda.frame import Reciprocal
from fxpasses.cuda.limits import A100, H100
from fxpasses.cuda.planner import choose_plan
from fxpasses.cuda.reproducer import compile_failure
from fxpasses.cuda.sizes import Facts, region_symbols, with_constants
from fxpasses.errors import FxPassesError
from fxpasses.fusion import partition
from fxpasses.fusion.groups import MAX_TENSORS
from fxpasses.fusion.index import Poly
from fxpasses.fusion.operators import OPERATORS
from tests.conformance.judge import assert_like_eager, without_dynamo
from tests.kernels.programs import CORE, randn
from tests.kernels.support import GPU, Compiled

TEXT = 'extern "C" __global__ void one(int* x) { *x = 1; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FXPASSES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    texts, original = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda text, options: texts.append(text) or original(text, options))
    return texts


def kernels_of(fn, inputs):
    compiled = Compiled(fn, "evaluator")
    compiled.check(inputs)
    return [kernel for schedule in compiled.schedules for kernel in schedule.kernels]


def assert_compiles(kernels):
    assert kernels
    for kernel in kernels:
        for limits in (A100, H100):
            generated = source.generate(kernel, source.example_facts(kernel), limits)
            assert nvrtc.cubin(source.full_text(generated), limits.architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("program", CORE[::4], ids=lambda program: program.name)
def test_generated_source_compiles_for_sm_80_and_sm_90(program):
    torch.manual_seed(0)
    assert_compiles(kernels_of(program.fn, program.inputs()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8])
def test_every_operator_of_the_table_compiles(dtype):
    def call(operator, x):
        return operator.evaluate(*[x] * len(set(re.findall(r"{\d}", operator.cuda))))

    def applies(operator):
        try:
            return call(operator, torch.ones(1, dtype=dtype)) is not None
        except (RuntimeError, NotImplementedError):
            return False

    operators = [operator for name, operator in OPERATORS.items() if name != "where" and applies(operator)]
    graphs = []
    without_dynamo(lambda x: [call(each, x) for each in operators], "evaluator", graphs)(torch.ones(3, dtype=dtype))
    assert graphs[0].program.schedule.calls == []
    assert_compiles(graphs[0].program.schedule.kernels)


def test_the_cache_serves_a_second_compile_for_the_same_card(cache, compiles):
    assert nvrtc.cubin(TEXT, 90) == nvrtc.cubin(TEXT, 90) != nvrtc.cubin(TEXT, 80)
    assert len(compiles) == len(list(cache.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:99] + b"?" + b[100:]])
def test_a_damaged_entry_is_compiled_again_and_replaced(cache, compiles, damage):
    binary = nvrtc.cubin(TEXT, 90)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert nvrtc.cubin(TEXT, 90) == nvrtc.cubin(TEXT, 90) == binary
    assert len(compiles) == 2


@pytest.mark.parametrize("obstacle", [lambda path: path.mkdir(mode=0o555), Path.touch], ids=["read-only", "a file"])
def test_a_cache_that_cannot_be_written_only_costs_time(cache, obstacle):
    obstacle(cache)
    assert nvrtc.cubin(TEXT, 90).startswith(b"\x7fELF")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_one_cache(cache, compiles):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        binaries = pool.starmap_async(nvrtc.cubin, [(TEXT, 90)] * 8).get(timeout=120)
    assert set(binaries) == {nvrtc.cubin(TEXT, 90)}
    assert compiles == [] and len(list(cache.iterdir())) == 1


def assert_reproduces(error):
    path = re.search(r"the region that computes \w+ did not compile; (\S+) reproduces it", str(error))[1]
    assert "no_such_function" in str(error)
    with pytest.raises(SystemExit, match="no_such_function"):
        runpy.run_path(path, run_name="__main__")


def test_a_compile_failure_names_the_region_and_saves_its_reproducer():
    (kernel,) = kernels_of(torch.sin, [randn(8, dtype=torch.float32)])
    good = source.generate(kernel, source.example_facts(kernel), H100)
    broken = replace(good, code=good.code.replace("sinf", "no_such_function"))
    with pytest.raises(nvrtc.CompileError) as log:
        nvrtc.cubin(source.full_text(broken), 90)
    assert_reproduces(compile_failure(kernel, broken, str(log.value)))


@pytest.mark.gpu
def test_a_compile_failure_reaches_the_caller(monkeypatch):
    monkeypatch.setitem(OPERATORS, "sin", replace(OPERATORS["sin"], cuda="no_such_function({0})"))
    with pytest.raises(FxPassesError) as caught:
        Compiled(lambda x: x.sin(), "gpu")(randn(8, dtype=torch.float32))
    assert_reproduces(caught.value)


@pytest.mark.parametrize("target", ["evaluator", GPU])
def test_a_very_large_region_is_split(target):
    def fn(*terms):
        x = sum(terms)
        for _ in range(120):
            x = x.sin() * 0.9 + 0.1
        for _ in range(12):
            x = x + x.softmax(-1)
        return x

    compiled = Compiled(fn, target)
    compiled.check([randn(4, 16, dtype=torch.float32) for _ in range(100)])
    compiled.assert_all_fused()
    regions = compiled.schedules[0].regions
    assert 2 < len(regions) < 16 and max(len(region.tensors) for region in regions) <= MAX_TENSORS


@pytest.mark.parametrize("target", ["emulator", GPU])
def test_fifty_sizes_compile_a_handful_of_kernels(target):
    compiled = Compiled(lambda x: F.layer_norm(x, (64,)).relu(), target, dynamic=None)
    for rows in range(70, 120):
        assert_like_eager(compiled, randn(rows, 64))
    launchers = [launcher for graph in compiled.graphs for launcher in graph.program.launchers]
    assert len(compiled.graphs) == 2
    assert len({source.code for launcher in launchers for source, _ in launcher.compiled.values()}) <= 6


def test_a_factor_that_no_vector_needs_changes_no_plan():
    def fn(x):
        return F.silu(x - x.float().mean((0, 2), keepdim=True))

    graph = make_fx(fn, tracing_mode="symbolic")(torch.empty(100, 64, 3136, dtype=torch.half, device="meta"))
    (region,) = partition(graph, "meta").regions
    fixed = {symbol: symbol.hint for symbol in region_symbols(region)}
    (batch,) = (symbol for symbol, n in fixed.items() if n == 100)
    for sizes in (range(17, 33), range(33, 65), range(65, 100)):
        each = [Facts.around(fixed | {batch: n}) for n in sizes]
        assert len({choose_plan(with_constants(region, facts), facts, H100)[2] for facts in each}) == 1


@pytest.mark.parametrize("target", ["emulator", GPU])
def test_one_kernel_serves_both_ends_of_its_sizes(target):
    compiled = Compiled(lambda x, bias: (x + bias).softmax(-1), target, dynamic=None)
    for n in (100, 99, 65, 127, 129, 255):
        assert_like_eager(compiled, randn(2, n, n), randn(n, n))
    (launcher,) = compiled.graphs[-1].program.launchers
    assert sum("Divisor{" in source.code for source, _ in launcher.compiled.values()) == 2


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 49, 64, 65, 50257, 2**30 - 1, 2**30 + 1, 2**31 - 1])
def test_a_reciprocal_divides_exactly(divisor):
    shift, multiplier = divmod(int(Reciprocal(divisor)), 2**32)
    last = (2**31 - 1) // divisor * divisor
    for n in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
        assert n * multiplier >> shift == n // divisor


@pytest.mark.parametrize("target", ["emulator", GPU])
def test_symbolic_sizes_that_have_not_changed_are_constants(target):
    compiled = Compiled(lambda x: F.batch_norm(x, None, None, training=True).relu(), target, dynamic=True)
    for shape in ((20, 16, 7, 7), (21, 16, 7, 7), (21, 16, 9, 9), (20, 16, 7, 7)):
        assert_like_eager(compiled, randn(*shape))
    ((launcher,),) = [graph.program.launchers for graph in compiled.graphs]
    sizes = [{p for p in source.parameters if isinstance(p, Poly)} for source, _ in launcher.compiled.values()]
    assert sizes[0] == set() and len(sizes[1]) == 1 < len(sizes[2])


def test_a_graph_with_an_effect_token():
    def fn(x):
        return torch.linalg.inv(x + 1) * 2  # its error check is an effect

    x = torch.eye(3, requires_grad=True)
    torch.testing.assert_close(without_dynamo(fn, "evaluator", [])(x), fn(x))


@pytest.mark.parametrize("limits", [H100, A100], ids=["H100", "A100"])
@pytest.mark.parametrize("channels", [3, 16, 20, 31, 64])
def test_a_large_reduction_over_crossed_layouts_fills_the_card(channels, limits):
    with torch.device("meta"):
        x, y = torch.empty(256, channels, 4096).half(), torch.empty(256, 4096, channels).half()
    graph = make_fx(lambda x, y: (x.float() * y.mT).sum((0, 2)), tracing_mode="fake")(x, y)
    (kernel,) = partition(graph, "meta").kernels
    assert source.generate(kernel, source.example_facts(kernel), limits).blocks.hint >= limits.processors // 3


def test_a_transpose_of_channels_in_pairs_is_staged():
    x, scale = torch.empty(40, 1003, 32, 2, device="meta"), torch.empty(40, 32, 1, 1, device="meta")
    graph = make_fx(lambda x, scale: x.permute(0, 2, 3, 1).contiguous() * scale, tracing_mode="fake")(x, scale)
    (kernel,) = partition(graph, "meta").kernels
    assert source.generate(kernel, source.example_facts(kernel), H100).shared_bytes > 0
