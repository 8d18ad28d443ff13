"""Outputs keep eager's dtypes and strides: recorded before the first rewrite, enforced after the last."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxpasses._torch import pytree
from fxpasses.errors import GraphError, OptionError, OutputDtypeError
from fxpasses.passes.builder import Builder
from fxpasses.passes.records import OutputRecord, Site, records_of
from fxpasses.passes.values import is_dense, same_layout, tensor_of

_EXPECTED = "fxpasses_expected"

# What an output must be: a dtype, an example that gives strides too, or None for anything.
Expectation = torch.dtype | torch.Tensor | None


def output_values(gm: GraphModule) -> list[Expectation]:
    return [tensor_of(leaf) for leaf in pytree.tree_leaves(gm.graph.output_node().args[0])]


def record_outputs(gm: GraphModule, expectations: list[Expectation]) -> None:
    gm.graph.output_node().meta[_EXPECTED] = expectations


def recorded_outputs(gm: GraphModule) -> list[Expectation]:
    """The outputs as they were the first time this was called on the graph."""
    meta = gm.graph.output_node().meta
    values = output_values(gm)
    # The partitioner may hand the joint graph's meta to a graph with other outputs.
    if len(meta.get(_EXPECTED, ())) != len(values):
        record_outputs(gm, values)
    return meta[_EXPECTED]


def _by_place(tree: Any) -> dict[str, Any]:
    return {pytree.keystr(path): leaf for path, leaf in pytree.tree_flatten_with_path(tree)[0]}


def _output_names(gm: GraphModule) -> list[str]:
    """Each output's place in the structure that the caller gets."""
    return list(_by_place(gm.graph.process_outputs(gm.graph.output_node().args[0])))


def _dtype(expected: torch.dtype | torch.Tensor) -> torch.dtype:
    return expected if isinstance(expected, torch.dtype) else expected.dtype


def match_outputs(dtypes: Any, gm: GraphModule) -> list[Expectation]:
    """One expectation for each output, from one dtype, a flat list, or a structure like that of the outputs."""
    if isinstance(dtypes, torch.dtype):
        values = output_values(gm)
        return [dtypes if isinstance(v, torch.Tensor) and v.is_floating_point() else None for v in values]
    given, names = _by_place(dtypes), _output_names(gm)
    if set(given) == set(names):
        return [given[name] for name in names]
    flat = isinstance(dtypes, (list, tuple)) and len(dtypes) == len(given)
    if len(given) == len(names) and (flat or not any("'" in name for name in names)):
        return list(given.values())
    raise OptionError(
        f"{len(given)} dtypes do not match the graph's {len(names)} outputs; give a dtype or None for each, in order"
    )


def enforce_outputs(gm: GraphModule, expectations: list[Expectation], *, repair: bool) -> bool:
    output = gm.graph.output_node()
    leaves, structure = pytree.tree_flatten(output.args[0])
    names = _output_names(gm)
    faults = [_fault(*each, repair=repair) for each in zip(names, leaves, expectations, strict=True)]
    build = Builder(gm.graph)
    records = []
    for index, (name, leaf, expected, fault) in enumerate(zip(names, leaves, expectations, faults, strict=True)):
        if expected is None:
            continue
        dtype = _dtype(expected)
        if fault:
            build.before(output, provenance=leaf)
            value = build.shared_cast(leaf, dtype, "user")
            leaves[index] = build.restride(value, expected) if _wrong_strides(value, expected) else value  # type: ignore[arg-type]
            output.args = (pytree.tree_unflatten(leaves, structure),)
        records.append(OutputRecord(Site.of(leaf), name, dtype, leaves[index].meta["val"].dtype, fault))
    records_of(gm).outputs = records
    return any(faults)


def _wrong_strides(node: Node, expected: Expectation) -> bool:
    """Strides with gaps or overlap belong to a view, which no copy could stand for."""
    if not isinstance(expected, torch.Tensor) or same_layout(node.meta["val"], expected):
        return False
    return is_dense(expected)


def _fault(name: str, leaf: Any, expected: Expectation, *, repair: bool) -> str:
    if expected is None:
        return ""
    label = f"output{name}"
    if (value := tensor_of(leaf)) is None:
        raise GraphError(f"{label} is not a tensor, so it has no dtype; give None for it")
    if isinstance(expected, torch.Tensor) and expected.dim() != value.dim():
        raise GraphError(
            f"{label} (node {leaf.name!r}) has {value.dim()} dimensions, not {expected.dim()}; fix the graph"
        )
    dtype = _dtype(expected)
    if value.dtype != dtype:
        fault = f"is {value.dtype}, not {dtype}"
    elif _wrong_strides(leaf, expected):
        fault = f"has strides {value.stride()}, not {expected.stride()}"  # type: ignore[union-attr]
    else:
        return ""
    if not repair:
        raise OutputDtypeError(f"{label} (node {leaf.name!r}) {fault}; convert it, or use on_mismatch='repair'")
    return fault
