"""Every private name that fxpasses takes from torch, so that a new torch release can break only this module."""

from __future__ import annotations

import copy
import gc
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.utils._pytree as pytree  # noqa: F401
from torch._C import _increment_version as increment_version  # noqa: F401
from torch._C import _set_grad_enabled as set_grad_enabled  # noqa: F401
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards  # noqa: F401
from torch._decomp import get_decompositions  # noqa: F401
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import CompileContext, TracingContext, tracing  # noqa: F401
from torch._ops import HigherOrderOperator, OpOverload  # noqa: F401
from torch._prims_common import are_strides_like_channels_last_or_false as is_channels_last_like  # noqa: F401
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast as enter_autocast  # noqa: F401
from torch.amp.autocast_mode import _exit_autocast as exit_autocast  # noqa: F401
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormModule  # noqa: F401
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: F401
from torch.utils._python_dispatch import _disable_current_modes as real_tensors  # noqa: F401
from torch.utils._sympy.functions import FloorDiv  # noqa: F401
from torch.utils._sympy.printers import PythonPrinter


def empty_fake(
    mode: FakeTensorMode,
    shape: Sequence[Any],
    strides: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device,
    storage: torch.UntypedStorage | None = None,
    offset: Any = 0,
) -> torch.Tensor:
    """A fake tensor made as the fake mode's own cache makes them, which is several times faster than dispatch."""
    shapes = mode.shape_env if torch.SymInt in map(type, (*shape, *strides, offset)) else None
    with torch._C._DisableTorchDispatch(), shapes.suppress_guards() if shapes else nullcontext():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(mode, meta if storage is None else meta.set_(storage, offset, shape, strides), device)


@contextmanager
def shape_inference(mode: FakeTensorMode) -> Iterator[None]:
    """Run ATen operators on fake tensors exactly as written, whatever the caller's autocast and gradient modes."""
    with mode, torch.no_grad(), no_autocast(), enable_python_dispatcher():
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


foreach_copy_, foreach_mul = torch._foreach_copy_, torch._foreach_mul
use_count = torch.Tensor._use_count  # type: ignore[attr-defined]
no_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView
no_autocast = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def tensor_guards(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tests, in C++, that its arguments are distinct objects with these types, devices, shapes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def table_of(root: torch.nn.Module, name: str) -> tuple[dict[str, Any], str] | None:
    """The dict that holds a parameter, buffer, submodule or plain attribute, and its key there."""
    path, _, key = name.rpartition(".")
    try:
        owner = root.get_submodule(path)
    except AttributeError:
        return None
    tables: list[dict[str, Any]] = [owner._parameters, owner._buffers, owner._modules, vars(owner)]
    return next(((table, key) for table in tables if key in table), None)


def adopt_state(module: torch.nn.Module, source: torch.nn.Module) -> None:
    """Give `module` copies of the submodules of `source`, and the very same parameters and buffers."""
    shared = {id(tensor): tensor for tensor in (*source.parameters(), *source.buffers())}
    for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training"):
        vars(module)[table] = copy.deepcopy(vars(source)[table], shared)


def aot_compile(module: Any, inputs: Sequence[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    """Like torch's `aot_autograd` backend, which spends a second importing Inductor to set up its logging."""
    from torch._dynamo.utils import flatten_graph_inputs  # importing Dynamo takes seconds
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified

    if any(isinstance(x, list | tuple | dict) for x in inputs):  # compiled autograd passes lists
        return flatten_graph_inputs(module, inputs, partial(aot_compile, settings=settings))
    untraced = torch.compiler.disable  # backward may compile and run inside a function that Dynamo is in
    compile_backward = settings["bw_compiler"]
    settings = settings | {"bw_compiler": untraced(lambda *args: untraced(compile_backward(*args)))}
    # Eager's backward runs outside autocast. Traced inside it, an fp32 island's gradient could overflow.
    with config.patch(backward_pass_autocast="off"), _resampling_kept_whole():
        return untraced(aot_module_simplified(module, inputs, **settings))


def every_size_is_a_guess(inputs: Sequence[Any]) -> bool:
    """Whether this is a function's first compile under `dynamic=True`, with no dimension marked by the user."""
    from torch._dynamo import config

    current = CompileContext.current_compile_id()
    marked = any(getattr(x, "_dynamo_dynamic_indices", None) for x in inputs)
    return not (config.assume_static_by_default or marked) and current is not None and current.frame_compile_id == 0


RESAMPLING = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)


@contextmanager
def _resampling_kept_whole() -> Iterator[None]:
    """torch traces interpolation as indexing, whose gradient ATen computes by sorting, many times slower than eager.

    Inside, autograd sees the whole operators. Python stands in for the C++ that would fix symbolic sizes.
    """
    from unittest.mock import patch

    from torch._decomp.decompositions import upsample_compute_output_size

    def by_size(whole: Any, x: torch.Tensor, size: Any, *rest: Any) -> torch.Tensor:
        *corners, factors = rest
        return whole(x, upsample_compute_output_size(x.shape, size, factors), *corners, *(factors or ()))

    def gradient(grad: torch.Tensor, size: Any, original: Any, *_: Any) -> torch.Tensor:
        return torch.empty(original, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))

    keys = torch._C.DispatchKey
    composite = keys.Autograd, keys.CompositeImplicitAutograd
    with ExitStack() as stack:
        for name in RESAMPLING:
            forward, backward = (getattr(torch.ops.aten, name + end) for end in ("", "_backward"))
            tables = {
                forward.default: {key: f for key, f in forward.default.py_kernels.items() if key not in composite},
                forward.vec: dict.fromkeys(composite, partial(by_size, forward.default)),
                backward.default: {keys.Meta: gradient},
            }
            for op, kernels in tables.items():
                op._dispatch_cache.clear()
                stack.callback(op._dispatch_cache.clear)
                stack.enter_context(patch.dict(op.py_kernels, kernels, clear=True))
        yield


def aot_metadata() -> Any:
    """What AOTAutograd knows of the graph being compiled. None under aot_function."""
    context = TracingContext.try_get()
    return context and context.fw_metadata


def _has_subclasses(metas: Sequence[Any]) -> bool:
    return any(type(meta).__name__ != "PlainTensorMeta" for meta in metas)


def returned_inputs() -> tuple[dict[int, int], dict[int, int]]:
    """Maps outputs of the forward graph being compiled to inputs: those that are new values, and those that alias."""
    if (meta := aot_metadata()) is None or meta.tokens or meta.is_rng_op_functionalized:
        return {}, {}
    if _has_subclasses([*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta]):
        return {}, {}  # a subclass takes several places
    outputs = enumerate(meta.output_info, meta.num_mutated_inp_runtime_indices)
    aliased = {place: out.base_idx for place, out in outputs if out.output_type.name in ("is_input", "alias_of_input")}
    updated = enumerate(meta.mutated_inp_runtime_indices)
    return {place: i for place, i in updated if not meta.input_info[i].mutates_metadata}, aliased


class PlainCall(NamedTuple):
    mutated: list[int]  # the inputs whose versions must be bumped
    differentiable: list[bool]  # for each output
    dynamic: dict[int, set[int]]  # the outputs' dimensions that Dynamo must not take as fixed in the next graph


def plain_call(inputs: Sequence[Any]) -> PlainCall | None:
    """What AOTAutograd's run-time wrappers do for the graph being compiled, or None if they would do anything more."""
    from torch._dynamo import config

    context, meta = TracingContext.try_get(), aot_metadata()
    if context is None or meta is None or context.fakify_first_call or config.compiled_autograd:
        return None
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter, FakeTensor) for x in tensors):
        return None
    epilogue = meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.num_intermediate_bases
    effects = meta.tokens or meta.is_rng_op_functionalized or meta.grad_enabled_mutation is not None
    subclasses = _has_subclasses(meta.subclass_fw_graph_out_meta)
    if epilogue or effects or subclasses or len(meta.input_info) != len(inputs):
        return None
    written = {storage_key(inputs[i]) for i in meta.mutated_graph_handled_indices}
    if sum(storage_key(x) in written for x in tensors if written and x.layout is torch.strided) > len(written):
        return None  # aliased inputs are merged into one base
    mutated = list(meta.mutated_graph_handled_indices_seen_by_autograd)
    dynamic = {i: output.dynamic_dims for i, output in enumerate(meta.output_info) if output.dynamic_dims}
    return PlainCall(mutated, [output.requires_grad for output in meta.output_info], dynamic)


def marked_dynamic(outputs: Sequence[Any], call: PlainCall) -> Sequence[Any]:
    for i, dims in call.dynamic.items():
        _dynamic_marker()(outputs[i], dims)
    return outputs


@cache
def _dynamic_marker() -> Callable[[torch.Tensor, set[int]], None]:
    from torch._functorch._aot_autograd import runtime_wrappers

    names = vars(runtime_wrappers)
    return names.get("mark_dynamo_propagated_dynamic_indices") or names["maybe_mark_dynamic_helper"]  # in torch 2.11


def is_plain_autograd() -> bool:
    """Whether gradients are on, with no saved-tensor hooks, function transform or forward-mode differentiation."""
    return (
        torch.is_grad_enabled()
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which is for function transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type, misc]


def plain_tangent(tangent: torch.Tensor | None) -> torch.Tensor | None:
    """One whose memory holds its values, or None for zeros."""
    if tangent is None or tangent._is_zerotensor():
        return None
    if type(tangent) is not torch.Tensor:  # such as the pending result of a collective
        from torch._functorch._aot_autograd import runtime_wrappers, schemas

        plain = schemas.PlainTensorMeta(0, schemas.MemoryFormatMeta(memory_format=torch.contiguous_format))
        return runtime_wrappers.AOTDispatchAutograd.process_runtime_tangent(tangent, plain)[0]
    return tangent.resolve_neg()


def min_cut_partition(choose: Callable[..., Any], joint: Any, inputs: Any, **settings: Any) -> Any:
    """torch's partitioner, saving `choose(graph, forward, backward, gradients)` unless a memory budget is set."""
    from torch._functorch import config, partitioners

    def choose_saved(graph: Any, info: Any, memory_budget: float = 1) -> Any:
        if memory_budget != 1:
            return partitioners.choose_saved_values_set(graph, info, memory_budget)
        return choose(graph, info.required_fw_nodes, info.tangents_closure, info.required_bw_nodes)

    # A copy of the function that sees our chooser. Patching the module would reach other threads' compilers too.
    original = partitioners.min_cut_rematerialization_partition
    scope = original.__globals__ | {"choose_saved_values_set": choose_saved}
    partition = types.FunctionType(original.__code__, scope, original.__name__, original.__defaults__)
    partition.__kwdefaults__ = original.__kwdefaults__
    with config.patch(cse=False):  # it would merge casts of different origins, and undo deliberate recomputation
        return partition(joint, inputs, **settings)


reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def python_expression(expr: Any, names: dict[Any, str]) -> str:
    """A size formula as Python, which may use `math` and `torch`, with its symbols renamed."""
    return PythonPrinter().doprint(expr.xreplace({s: type(s)(names[s], **s.assumptions0) for s in expr.free_symbols}))


def direct_call(target: Any) -> Any:
    """The cheapest way to call an operator: its C++ binding, without the Python wrapper around it."""
    if type(target) is not OpOverload:
        return target
    name = target._schema.name.removeprefix("aten::")
    # Where a hand-written binding takes exactly the schema's arguments, it parses them faster still.
    bound = target._overloadname == "default" and name in ("convolution", "mm", "addmm", "bmm", "baddbmm")
    return getattr(torch._C._VariableFunctions, name) if bound else target._op


def raw_allocator() -> tuple[Any, Any]:
    """Reserve bytes for a stream, and release them, in torch's caching allocator without making a tensor."""
    return torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete


def cuda_runtime() -> tuple[Any, Any, Any]:
    """Uninitialised allocation, the current device and a device's current stream, without their Python wrappers."""
    torch.cuda.init()
    allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return allocate, torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


preserve_versions = torch.autograd._unsafe_preserve_version_counter


@contextmanager
def private_dynamo() -> Iterator[None]:
    """Inside, torch.compile starts afresh and compiles backward at once. Afterwards its caches are as they were."""
    from unittest.mock import patch

    from torch._dynamo import config, convert_frame, eval_frame, pgo
    from torch._functorch import config as aot_config
    from torch._subclasses import fake_tensor

    def seen_code() -> dict[int, types.CodeType]:
        return {id(code): code for ref in convert_frame.input_codes.seen if (code := ref())}

    # The caches hang on code objects and cannot be pruned, so functions that have one get a copy of their code.
    with convert_frame.compile_lock:
        known = {key: code for key, code in seen_code().items() if eval_frame._debug_get_cache_entry_list(code)}
        originals = {f: f.__code__ for f in gc.get_referrers(*known.values()) if isinstance(f, types.FunctionType)}
        for function, code in originals.items():
            function.__code__ = code.replace()
    try:
        with (
            patch.object(pgo, "_CODE_STATE", None),  # the sizes seen so far, which decide what is dynamic
            patch.object(convert_frame, "input_codes", type(convert_frame.input_codes)()),
            patch.dict(eval_frame.cached_backends),
            patch.object(fake_tensor.log, "disabled", True),  # it logs a traceback for an error that it also raises
            config.patch(suppress_errors=False),
            aot_config.patch(force_non_lazy_backward_lowering=True),
        ):
            try:
                yield
            finally:
                for code in [code for key, code in seen_code().items() if key not in known]:
                    eval_frame.reset_code(code)
    finally:
        for function, code in originals.items():
            function.__code__ = code


def uncompiled(model: Any) -> Any:
    """What was given to torch.compile, if this is its result."""
    from torch._dynamo.eval_frame import OptimizedModule, innermost_fn

    return model._orig_mod if isinstance(model, OptimizedModule) else innermost_fn(model)


def code_being_compiled() -> types.CodeType:
    return TracingContext.get().traced_code[0]


def backend_failure(error: Exception) -> BaseException | None:
    """What a torch.compile backend raised, if that is the cause of this error."""
    from torch._dynamo.exc import BackendCompilerFailed

    return error.inner_exception if isinstance(error, BackendCompilerFailed) else None


def output_roles(gm: torch.fx.GraphModule) -> list[tuple[str, int] | None]:
    """For each output of a graph from AOTAutograd: the traced function's ("output", i), or ("gradient", input i)."""
    from torch._functorch._aot_autograd.descriptors import GradAOTOutput, PlainAOTInput, PlainAOTOutput

    def role(description: Any) -> tuple[str, int] | None:
        if isinstance(description, GradAOTOutput) and isinstance(description.grad_of, PlainAOTInput):
            return "gradient", description.grad_of.idx
        return ("output", description.idx) if isinstance(description, PlainAOTOutput) else None

    return list(map(role, gm.graph.output_node().meta["desc"]))


def input_index(placeholder: torch.fx.Node) -> int:
    """Which of the traced function's inputs a placeholder from AOTAutograd is, or -1."""
    return getattr(placeholder.meta.get("desc"), "idx", -1)


def running_backward_node() -> Any:
    return torch._C._current_autograd_node()
