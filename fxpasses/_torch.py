"""Every private name that fxpasses takes from torch, so that a new torch release can break only this module."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.utils._pytree as pytree  # noqa: F401
from torch._C import _set_grad_enabled as set_grad_enabled  # noqa: F401
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload  # noqa: F401
from torch._prims_common import are_strides_like_channels_last_or_false as is_channels_last_like  # noqa: F401
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast as enter_autocast  # noqa: F401
from torch.amp.autocast_mode import _exit_autocast as exit_autocast  # noqa: F401
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormModule  # noqa: F401
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module  # noqa: F401
from torch.utils._python_dispatch import _disable_current_modes as real_tensors  # noqa: F401


def empty_fake(
    mode: FakeTensorMode, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A fake tensor made as the fake mode's own cache makes them, which is several times faster than dispatch."""
    with torch._C._DisableTorchDispatch(), mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
        return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)


@contextmanager
def shape_inference(mode: FakeTensorMode) -> Iterator[None]:
    """Run ATen operators on fake tensors exactly as written, whatever the caller's autocast and gradient modes."""
    with mode, torch.no_grad(), torch._C._DisableAutocast(), enable_python_dispatcher():
        yield


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


@cache
def has_autocast_rule(op: Any) -> bool:
    keys = torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA
    if not isinstance(op, OpOverload) or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def copy_calling_convention(source: torch.fx.Graph, target: torch.fx.Graph) -> None:
    target.set_codegen(copy.deepcopy(source._codegen))


def size_hint(size: Any) -> int:
    """A typical value of a size. Unlike int(), it adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 64)))
