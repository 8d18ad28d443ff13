"""An embedding's gradient. Each token's rows are added in a fixed order, so that results repeat."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxpasses._torch import size_hint
from fxpasses.fusion.index import Indirect, Poly
from fxpasses.fusion.ir import Access, Value, shape_of, strides_of
from fxpasses.fusion.lowering import Site, lowers

FEW_TOKENS = 512  # up to which ATen's kernel, which needs no sort, is faster
FEW_ROWS = 8  # of a table, up to which each is a sum of its own over all the tokens
CHUNK_BITS = 6
CHUNK = 1 << CHUNK_BITS  # rows that are added up beforehand, so that a frequent token takes a thread few steps


def _sums(rows: Tensor, starts: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    """For each start and count, the sum of that many rows. The caller vouches that they exist."""
    owners = torch.repeat_interleave(counts)
    positions = torch.arange(len(owners), device=rows.device) + (starts + counts - counts.cumsum(0))[owners]
    return _no_sums(rows, starts, counts, dtype).index_put_((owners,), rows[positions].to(dtype), accumulate=True)


def _no_sums(rows: Tensor, starts: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.new_zeros(starts.shape[0], rows.shape[1], dtype=dtype)


_library = torch.library.Library("fxpasses", "FRAGMENT")
_library.define("sum_ranges(Tensor rows, Tensor starts, Tensor counts, ScalarType dtype) -> Tensor")
_library.impl("sum_ranges", _sums, "CompositeExplicitAutograd")
_library.impl("sum_ranges", _no_sums, "Meta")
sum_ranges = torch.ops.fxpasses.sum_ranges.default


@lowers(sum_ranges, rereads=1)
def _sum_ranges(site: Site, rows: Node, starts: Node, counts: Node, dtype: torch.dtype) -> Value:
    assert rows not in site.lowering.inlined  # `rereads` stores anything but a view or a widening cast
    extent, (row_stride, stride) = shape_of(rows)[0], strides_of(rows)
    start, count = (Poly.of(Indirect(site.read(x, site.index[:1]), extent + 1)) for x in (starts, counts))
    first = Access(rows, start * row_stride + site.index[1] * stride, site.mask)
    return site.build.make("series", dtype, attr=(first, row_stride, count))


def embedding_backward(grad: Tensor, tokens: Tensor, vocabulary: int, padding: int, by_frequency: bool) -> Any:
    if free_unbacked_symbols([grad, vocabulary]) or size_hint(tokens.numel()) <= FEW_TOKENS:
        return NotImplemented
    if not (grad.is_floating_point() and grad.numel()):
        return NotImplemented
    add_up = _by_masking if isinstance(vocabulary, int) and 0 < vocabulary <= FEW_ROWS else _by_sorting
    wide = torch.promote_types(grad.dtype, torch.float32)
    total, counts = add_up(grad.reshape(tokens.numel(), -1), tokens.flatten(), vocabulary, padding, wide)
    return (total / counts.clamp(min=1)[:, None] if by_frequency else total).to(grad.dtype)


def _by_masking(
    grad: Tensor, tokens: Tensor, vocabulary: int, padding: int, wide: torch.dtype
) -> tuple[Tensor, Tensor]:
    masks = [(tokens == row) & (tokens != padding) for row in range(vocabulary)]
    totals = [torch.where(mask[:, None], grad.to(wide), 0).sum(0) for mask in masks]
    return torch.stack(totals), torch.stack([mask.sum() for mask in masks])


def _by_sorting(
    grad: Tensor, tokens: Tensor, vocabulary: int, padding: int, wide: torch.dtype
) -> tuple[Tensor, Tensor]:
    count, device = tokens.numel(), grad.device
    # A radix sort takes a pass for each byte of its keys.
    key = next(t for t in (torch.int16, torch.int32, torch.int64) if vocabulary < 256**t.itemsize)
    ids, lowest = torch.arange(vocabulary + 1, device=device), torch.iinfo(key).min
    keys, order = (tokens.long() + lowest).to(key).sort(stable=True)
    bounds = torch.searchsorted(keys, (ids + lowest).to(key))
    start = bounds[:-1]
    end = torch.where(ids[:-1] == padding, start, bounds[1:])

    chunks = count // CHUNK + 2  # never 0 or 1, on which torch would specialise
    rows = grad[order[torch.arange(chunks * CHUNK, device=device).clamp(max=count - 1)]]
    subtotals = rows.view(chunks, CHUNK, -1).to(wide).sum(1)
    low = torch.minimum((start + CHUNK - 1) & -CHUNK, end)
    high = torch.maximum(end & -CHUNK, low)
    total = sum_ranges(rows, start, low - start, wide) + sum_ranges(rows, high, end - high, wide)
    return total + sum_ranges(subtotals, low >> CHUNK_BITS, (high - low) >> CHUNK_BITS, wide), end - start
