"""Returns an updated input, or a view of it, from that input and not from the value that was copied into it.

With dynamic shapes AOTAutograd rebuilds such a result from its storage offset, which only the input has right. And the
new value then needs no memory of its own.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from fxpasses._torch import returned_inputs
from fxpasses.passes.builder import Builder
from fxpasses.rewrites.nodes import aten, is_view


def view_inputs_themselves(gm: GraphModule) -> None:
    output, inputs, build = gm.graph.output_node(), gm.graph.find_nodes(op="placeholder"), Builder(gm.graph)
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    copies = gm.graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated, aliased = returned_inputs()
    new_values = {copy.args[0]: copy.args[1] for copy in copies} | {inputs[i]: results[p] for p, i in updated.items()}
    for place, index in aliased.items():
        view, chain = inputs[index], [results[place]]
        while chain[-1] is not new_values.get(view) and is_view(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
        if chain.pop() is new_values.get(view):
            for step in reversed(chain):
                build.before(output, provenance=step)
                view = build(step.target, view, *step.args[1:], **step.kwargs)
            results[place] = view
    output.args = (tuple(results),)
