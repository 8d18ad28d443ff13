"""Time the passes and the partitioner against tracing, on fp16 graphs of growing size. Needs no GPU.

python scripts/pass_scaling.py [--nodes 1000 5000 20000]
"""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from functorch.compile import aot_module_simplified, make_boxed_func
from tabulate import tabulate
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses import fusion
from fxpasses.options import Options
from fxpasses.passes import optimize, prepare_for_fusion, stamp_origins

CHANNELS = 16


def block(x: torch.Tensor, kernel: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """A residual block with batch norm, squeeze and excitation, views, and a cast written by the user."""
    y = F.batch_norm(F.conv2d(x, kernel), None, None, weight, bias, training=True)
    y = y * y.sigmoid()
    gate = y.flatten(2).mean(-1).tanh()
    y = (y * gate[:, :, None, None] + x).relu()
    return (y.float() * 0.5).half()


def program(blocks: int) -> tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]:
    def network(x: torch.Tensor, kernel: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        for _ in range(blocks):
            x = block(x, kernel, weight, bias)
        return x

    x, kernel = torch.zeros(2, CHANNELS, 4, 4).half(), torch.zeros(CHANNELS, CHANNELS, 1, 1).half()
    return network, (x, kernel, torch.ones(CHANNELS), torch.ones(CHANNELS))


def trace_with_compile(blocks: int) -> GraphModule:
    """Dynamo and AOTAutograd, as they run before the backend. The graph is never executed."""
    network, inputs = program(blocks)
    graphs = []

    def compiler(gm: GraphModule, example_inputs: object) -> Callable[..., Any]:
        graphs.append(gm)
        return make_boxed_func(lambda *args: [inputs[0]])

    def backend(gm: GraphModule, example_inputs: list[torch.Tensor]) -> Callable[..., Any]:
        stamp_origins(gm)
        return aot_module_simplified(gm, example_inputs, fw_compiler=compiler)

    torch.compiler.reset()
    torch.compile(network, backend=backend, fullgraph=True)(*inputs)
    return graphs[0]


def trace_with_make_fx(blocks: int) -> GraphModule:
    network, inputs = program(blocks)
    return make_fx(network, tracing_mode="fake")(*inputs)


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Processor time, so that other work on the machine does not count."""
    gc.collect()
    start = time.process_time()
    return function(*args), time.process_time() - start


def measure(blocks: int) -> dict[str, float]:
    _, bare_tracing = timed(trace_with_make_fx, blocks)
    gm, tracing = timed(trace_with_compile, blocks)
    nodes = len(gm.graph.nodes)
    _, standalone = timed(optimize, gm)
    _, passes = timed(prepare_for_fusion, gm, Options(), lambda node: fusion.is_fusible(node, "cpu"))
    _, partitioning = timed(fusion.partition, gm, "cpu")
    return {
        "nodes": nodes,
        "torch.compile's tracing (s)": tracing,
        "make_fx (s)": bare_tracing,
        "optimize (s)": standalone,
        "passes (s)": passes,
        "partitioning (s)": partitioning,
        "both (ms/node)": (passes + partitioning) / nodes * 1e3,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 5000, 20000], help="graph sizes to measure")
    sizes = parser.parse_args().nodes
    measure(1)  # imports and caches
    per_block = len(trace_with_compile(2).graph.nodes) - len(trace_with_compile(1).graph.nodes)
    print(tabulate([measure(max(1, round(size / per_block))) for size in sizes], headers="keys", floatfmt=".2f"))


if __name__ == "__main__":
    main()
