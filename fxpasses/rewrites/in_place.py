"""Makes partial updates in place again. As traced, writing one token into a cache copies the whole cache twice."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node, map_arg

from fxpasses.passes.aliasing import UNSEEN_WRITE
from fxpasses.passes.builder import Builder
from fxpasses.passes.values import dim_order, is_dense, same_layout, signature
from fxpasses.rewrites.nodes import Predicate, aten, is_view, numel, on_device, readers, value

MIN_ELEMENTS = 1 << 18  # of an input; one fused kernel rewrites a smaller one faster than two launches
MAX_SHARE = 4  # a slice is written in place if the input is so many times larger

_INDEXED = "index_put index_copy index_add index_fill scatter scatter_add scatter_reduce masked_scatter"
IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name in _INDEXED.split()
    for overload in getattr(aten, f"{name}_").overloads()
}
VIEWS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}


def update_in_place(gm: GraphModule, device_type: str, fusible: Predicate) -> None:
    """For a functional graph that may end in copies into its inputs."""
    build = Builder(gm.graph)
    for copy in gm.graph.find_nodes(op="call_function", target=aten.copy_.default):
        updates = _updates_before(copy) if on_device(copy, device_type) else []
        if updates and all(_pays(update, fusible) and _can_overwrite(update, copy) for update in updates):
            gm.graph.erase_node(copy)
            for update in updates:
                _overwrite(build, update)
    for node in reversed(gm.graph.nodes):
        if node.target in IN_PLACE and on_device(node, device_type) and not fusible(node):
            base = node.all_input_nodes[0]
            temporary = base.target in IN_PLACE or (fusible(base) and not is_view(base))
            if temporary and len(base.users) == 1 and _can_overwrite(node):
                _overwrite(build, node)


def _updates_before(copy: Node) -> list[Node]:
    """The updates that lead from an input to the value that is copied back into it, in order."""
    target, node = copy.args[:2]
    if copy.users or not isinstance(node, Node) or any(reader.op == "output" for reader in readers(_viewed(node))):
        return []
    updates = []
    while node.target in IN_PLACE or node.target in VIEWS or _is_reshape(node):
        updates += [node] * (not is_view(node))
        node = node.all_input_nodes[0]
    return updates[::-1] if node is target and node.op == "placeholder" else []


def _is_reshape(node: Node) -> bool:
    """Between contiguous tensors, so that it moves no element."""
    if node.target is not aten.view.default:
        return False
    return all(is_dense(x) and dim_order(x) == [*range(x.dim())] for x in map(value, (node, node.args[0])))


def _viewed(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _nesting(update: Any) -> list[Any]:
    """The update, then that of the slice which it writes back, and so on."""
    if update.target in VIEWS and len((inner := update.args[1]).users) == 1 and inner.target in (*IN_PLACE, *VIEWS):
        view = inner.args[0]
        if (view.target, view.args) == (VIEWS[update.target], (update.args[0], *update.args[2:])) and not update.kwargs:
            return [update, *_nesting(inner)]
    return [update]


def _pays(update: Node, fusible: Predicate) -> bool:
    innermost = _nesting(update)[-1]
    small = innermost.target in IN_PLACE or MAX_SHARE * numel(innermost.args[1]) <= numel(update)
    return not fusible(innermost) or (small and numel(update) >= MIN_ELEMENTS)


def _can_overwrite(update: Node, copy: Node | None = None) -> bool:
    old, new, owner = value(update.args[0]), value(update), _viewed(update.all_input_nodes[0])
    # After the copy, a reader of the input sees the new value either way.
    later = [r for r in readers(owner) if r > update and not (copy and owner is copy.args[0] and r >= copy)]
    return (
        same_layout(old, new)
        and (update.target in IN_PLACE or signature(old.storage_offset()) == signature(new.storage_offset()))
        and not later
    )


def _overwrite(build: Builder, update: Any) -> None:
    base = destination = update.args[0]
    nesting = _nesting(update)
    build.before(update)

    def apart(operand: Node) -> Node:
        return build(aten.clone.default, operand) if _viewed(operand) is _viewed(base) else operand

    op, args, kwargs = IN_PLACE.get(nesting[-1].target), nesting[-1].args[1:], nesting[-1].kwargs
    if op is None:
        assigned = args[0].target is aten.copy.default and value(args[0]).dtype == value(base).dtype
        piece = args[0].args[1] if assigned else args[0]
        op, args, kwargs = aten.copy_.default, (piece,), {}
    args, kwargs = map_arg((args, kwargs), apart)
    if update.target in IN_PLACE:
        update.target, update.args, update.kwargs = op, (base, *args), kwargs
        update.meta[UNSEEN_WRITE] = len(base.users) == 1 and not is_view(base)
        return
    for step in (step for step in nesting if step.target in VIEWS):
        destination = build(VIEWS[step.target], destination, *step.args[2:], **step.kwargs)
    build.node(op, (destination, *args), kwargs, value(destination))
    update.replace_all_uses_with(base)
    for step in nesting:
        update.graph.erase_node(step)
