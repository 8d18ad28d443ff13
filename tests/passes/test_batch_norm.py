import itertools

import pytest
import torch
import torch.nn.functional as F

from fxpasses.options import Options
from fxpasses.passes import EnforceOutputDtypes, PromoteBatchNorm, optimize, prepare_for_fusion

from .helpers import (
    BF16,
    F16,
    F32,
    F64,
    assert_matches,
    aten,
    calls,
    check,
    error,
    export,
    fresh,
    has_batch_norm,
    in_float64,
    run,
    trace,
)

C = 3


def operands(shape=(4, C, 5, 2), dtype=F16, parameters=F32, device="cpu"):
    x = (torch.randn(shape) * 3 + 5).to(device, dtype)
    return x, *[(torch.rand(C) + 0.5).to(device, parameters) for _ in range(4)]


def promoted(fn, *inputs, **kwargs):
    gm, modified = PromoteBatchNorm()(trace(fn, *inputs, **kwargs))
    assert modified and not has_batch_norm(gm)
    return gm


FORWARD = {
    "native": lambda *t: aten.native_batch_norm(*t, True, 0.3, 1e-3),
    "native_eval": lambda *t: aten.native_batch_norm(*t, False, 0.3, 1e-3),
    "legit": lambda *t: aten._native_batch_norm_legit(*t, True, 0.3, 1e-3),
    "no_stats": lambda *t: aten._native_batch_norm_legit(*t[:3], True, 0.3, 1e-3),
    "functional": lambda *t: aten._native_batch_norm_legit_functional(*t, True, 0.3, 1e-3),
    "functional_eval": lambda *t: aten._native_batch_norm_legit_functional(*t, False, 0.3, 1e-3),
    "no_training": lambda *t: aten._native_batch_norm_legit_no_training(*t, 0.3, 1e-3),
    "with_update": lambda *t: aten._batch_norm_with_update(*t, 0.3, 1e-3),
    "with_update_functional": lambda *t: aten._batch_norm_with_update_functional(*t, 0.3, 1e-3),
    "no_update": lambda *t: aten._batch_norm_no_update(*t, 0.3, 1e-3),
    "no_parameters": lambda x, *_: aten.native_batch_norm(x, None, None, None, None, True, 0.3, 1e-3),
    "statistics_only": lambda x, w, b, m, v: aten.native_batch_norm(x, None, None, m, v, True, 0.3, 1e-3),
}


@pytest.mark.parametrize("dtype, parameters", [(F16, F32), (BF16, BF16)], ids=str)
@pytest.mark.parametrize("overload", FORWARD)
def test_every_forward_overload_matches_eager(overload, dtype, parameters):
    inputs = operands(dtype=dtype, parameters=parameters)
    check(promoted(FORWARD[overload], *inputs), FORWARD[overload], *inputs)


@pytest.mark.parametrize("training", [True, False])
def test_composite_overloads_match_eager(training):
    def fn(*tensors):
        y = aten.batch_norm(*tensors, training, 0.3, 1e-3, True)
        return y, aten._batch_norm_impl_index(*tensors, training, 0.3, 1e-3, True)[:3]

    inputs = operands()
    check(promoted(fn, *inputs, pre_dispatch=True), fn, *inputs)


def backward(x, weight, bias, mean, var, gradient, training=True, mask=(True, True, True)):
    _, saved_mean, invstd = aten.native_batch_norm(x, weight, bias, mean, var, training, 0.1, 1e-5)
    return aten.native_batch_norm_backward(gradient, x, weight, mean, var, saved_mean, invstd, training, 1e-5, mask)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(9, C), (4, C, 7), (4, C, 5, 2), (2, C, 3, 2, 4)], ids=str)
def test_backward_matches_eager_and_is_as_accurate(shape, training):
    def fn(*tensors):
        return backward(*tensors, training)

    inputs = *operands(shape), torch.randn(shape).half()
    gm = promoted(fn, *inputs)
    check(gm, fn, *inputs, precision=F16)
    for ours, eager, exact in zip(gm(*fresh(inputs)), fn(*fresh(inputs)), fn(*in_float64(inputs)), strict=True):
        assert error(ours, exact) <= 1.1 * error(eager, exact) + 1e-5


def test_backward_without_affine_parameters():
    def fn(x, gradient):
        return backward(x, None, None, None, None, gradient, mask=(True, False, False))

    inputs = operands()[0], torch.randn(4, C, 5, 2).half()
    check(promoted(fn, *inputs), fn, *inputs)


def test_batch_norm_backward_overload():
    def fn(x, weight, bias, mean, var, gradient):
        _, *saved, reserve = aten._batch_norm_with_update(x, weight, bias, mean, var, 0.1, 1e-5)
        return aten.batch_norm_backward(gradient, x, weight, mean, var, *saved, True, 1e-5, [True] * 3, reserve)

    inputs = *operands(), torch.randn(4, C, 5, 2).half()
    check(promoted(fn, *inputs), fn, *inputs, precision=F16)


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_vendor_overloads_compute_what_the_native_ones_do(library):
    """Traced on the meta device, since only a GPU runs them. What they expand to runs anywhere."""

    def fn(x, weight, bias, mean, var, gradient):
        y, *saved = getattr(aten, f"{library}_batch_norm")(x, weight, bias, mean, var, True, 0.1, 1e-5)
        gradients = getattr(aten, f"{library}_batch_norm_backward")(
            x, gradient, weight, mean, var, *saved[:2], 1e-5, *saved[2:]
        )
        return y, gradients

    def native(x, weight, bias, mean, var, gradient):
        return F.batch_norm(x, None, None, weight, bias, True), backward(x, weight, bias, mean, var, gradient)

    inputs = *operands(), torch.randn(4, C, 5, 2).half()
    check(promoted(fn, *[t.to("meta") for t in inputs]), native, *inputs, precision=F16)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[1::2], ids=str)
def test_results_have_eagers_strides_for_any_input_layout(order):
    def fn(*tensors):
        y = aten.native_batch_norm(*tensors[:5], True, 0.1, 1e-5)[0]
        return y, y + 1, y.permute(order).reshape(-1), backward(*tensors)

    x, *parameters = operands()
    x = x.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    inputs = x, *parameters, torch.randn(x.shape).half()
    check(promoted(fn, *inputs), fn, *inputs, precision=F16)


def test_channels_last_is_recognised_with_dimensions_of_size_one():
    x, *parameters = operands((1, C, 5, 1))
    inputs = x.as_strided(x.shape, (3, 1, 3, 9)), *parameters
    check(promoted(FORWARD["native"], *inputs), FORWARD["native"], *inputs)


def test_wrong_traced_dtype_of_statistics_is_corrected_downstream():
    def fn(*tensors):
        return FORWARD["native"](*tensors)[1] * 2

    inputs = operands()
    gm = trace(fn, *inputs)
    assert not EnforceOutputDtypes()(gm).modified
    check(gm, fn, *inputs)
    assert optimize(gm)(*inputs).dtype == F32


def test_statistics_update_when_the_result_is_unused():
    def fn(x, *rest):
        aten.native_batch_norm(x, *rest, True, 0.1, 1e-5)
        return x + 1

    inputs = operands()
    gm = promoted(fn, *inputs)
    gm.graph.eliminate_dead_code()
    check(gm, fn, *inputs)


def test_one_layer_called_twice_reads_its_updated_statistics():
    def fn(x, weight, bias, mean, var):
        return [F.batch_norm(x, mean, var, weight, bias, training, 0.5) for training in (False, True, False)]

    inputs = operands(dtype=BF16, parameters=BF16)
    check(optimize(trace(fn, *inputs)), fn, *inputs)


def test_variance_survives_a_large_mean_and_exceeds_fp16():
    _, *parameters = operands()
    inputs = (torch.randn(64, C) * 400 + 30000).half(), *parameters
    ours, exact = fresh(inputs), in_float64(inputs)
    y = promoted(FORWARD["native"], *inputs)(*ours)[0]
    assert error(y, FORWARD["native"](*exact)[0]) < 1e-3
    torch.testing.assert_close(ours[4], exact[4].float())


def test_empty_batch_leaves_the_statistics_alone():
    layer, x = torch.nn.BatchNorm2d(C), torch.zeros(0, C, 2, 2).half()
    gm = optimize(export(layer, x).module())
    assert gm(x).shape == x.shape and gm.running_var.tolist() == [1] * C


@pytest.mark.parametrize("batch", [0, 3, 7])
def test_exported_batch_size_may_vary(batch):
    layer, eager = torch.nn.BatchNorm2d(C), torch.nn.BatchNorm2d(C)
    gm = optimize(export(layer, operands()[0], dynamic_shapes=({0: torch.export.Dim("batch")},)).module())
    x = operands((batch, C, 5, 2))[0]
    assert not has_batch_norm(gm)
    assert_matches((run(gm, x), gm.running_mean, gm.running_var), (eager(x), eager.running_mean, eager.running_var))


def test_symbolic_sizes_gain_no_guards():
    gm = trace(backward, *operands((4, C, 5, 6)), torch.randn(4, C, 5, 6).half(), tracing_mode="symbolic")
    shape_env = next(iter(gm.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = len(shape_env.guards)
    prepare_for_fusion(gm, Options(), lambda node: True)
    gm.recompile()
    assert len(shape_env.guards) == guards and not has_batch_norm(gm)
    check(gm, backward, *operands((7, C, 2, 9)), torch.randn(7, C, 2, 9).half(), precision=F16)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_wide_types_are_expanded_only_for_fusion(dtype):
    inputs = *operands(dtype=dtype, parameters=dtype), torch.randn(4, C, 5, 2, dtype=dtype)
    gm = trace(backward, *inputs)
    assert not PromoteBatchNorm()(gm).modified
    prepare_for_fusion(gm, Options(), lambda node: True)
    gm.recompile()
    assert not has_batch_norm(gm) and not calls(gm, aten._to_copy.default)
    check(gm, backward, *inputs)


def test_forward_has_three_full_size_operations_between_its_casts():
    inputs = operands()
    gm = promoted(FORWARD["functional"], *inputs)
    full = [
        n.target
        for n in gm.graph.nodes
        if n.op == "call_function" and getattr(n.meta["val"], "shape", 0) == inputs[0].shape
    ]
    assert full == [aten._to_copy.default, aten.sub.Tensor, aten.mul.Tensor, aten.add.Tensor, aten._to_copy.default]
