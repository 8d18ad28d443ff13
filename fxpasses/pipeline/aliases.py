"""Returns an updated input, or a view of it, from that input and not from the value that was copied into it.

With dynamic shapes AOTAutograd rebuilds such a result from its storage offset, which only the input has right. And the
new value then needs no memory of its own.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from fxpasses._torch import aliased_inputs
from fxpasses.passes.builder import Builder
from fxpasses.passes.values import signature
from fxpasses.rewrites.nodes import is_view, value


def view_inputs_themselves(gm: GraphModule) -> None:
    output, inputs, build = gm.graph.output_node(), gm.graph.find_nodes(op="placeholder"), Builder(gm.graph)
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for place, index in aliased_inputs().items():
        chain: list[Node] = [results[place]]
        while is_view(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
        base, view = chain.pop(), inputs[index]
        if base is not view and signature(value(base)) == signature(value(view)):
            for step in reversed(chain):
                build.before(output, provenance=step)
                view = build(step.target, view, *step.args[1:], **step.kwargs)
            results[place] = view
    output.args = (tuple(results),)
