"""The entries of torch's databases that cannot be compared with eager, and why."""

import torch

_OPERATORS = {
    "its result is uninitialised memory": "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    "its result is random; tests/kernels/test_dropout.py covers dropout": """
        nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d native_dropout nn.functional.rrelu
        nn.functional.alpha_dropout nn.functional.feature_alpha_dropout nn.functional.multi_head_attention_forward
        nn.functional.scaled_dot_product_attention""",
    "its result is sparse": "to_sparse sparse.mm sparse.sampled_addmm",
    "its result is complex": "chalf cfloat cdouble view_as_complex complex polar",
    "it compiles CUDA of its own": """jiterator_unary jiterator_binary jiterator_4inputs_with_extra_args
        jiterator_binary_return_by_ref jiterator_2inputs_2outputs""",
    "it resizes its input": "resize_ resize_as_",
}
_MODULES = {
    "it has no parameters until it has run, and then it is the plain convolution": """nn.LazyConv1d nn.LazyConv2d
        nn.LazyConv3d nn.LazyConvTranspose1d nn.LazyConvTranspose2d nn.LazyConvTranspose3d""",
    "torch.compile does not trace recurrent layers": "nn.RNN nn.GRU nn.LSTM",
}
OPERATORS, MODULES = (
    {name: reason for reason, names in table.items() for name in names.split()} for table in (_OPERATORS, _MODULES)
)

# Eager lays these results out in one way on the CPU, and tracing follows CUDA. Values and dtypes are still compared.
STRIDES_ON_CPU = frozenset({"nn.functional.logsigmoid", "nn.LogSigmoid", "native_dropout_backward"})

# For each entry, a type in which eager is no reference. Its float64 kernels use 1/6 rounded to float32. It blends bytes
# in fixed point, only on the CPU, and without Dynamo torch traces that as floating point.
DTYPES = dict.fromkeys(("nn.functional.hardsigmoid", "nn.Hardsigmoid"), torch.float64)
DTYPES |= dict.fromkeys(("nn.functional.hardswish", "nn.Hardswish"), torch.float64)
DTYPES |= dict.fromkeys(("nn.functional.interpolate.bilinear", "nn.functional.upsample_bilinear"), torch.uint8)

# Several operators in a row. Eager's error on a few elements is then no measure of the roundings between them.
_CHAINS = """nn.functional.cosine_similarity nn.functional.normalize masked.normalize nn.functional.triplet_margin_loss
    nn.functional.triplet_margin_with_distance_loss nn.MultiheadAttention nn.Transformer nn.TransformerEncoder
    nn.TransformerEncoderLayer nn.TransformerDecoderLayer nn.functional.binary_cross_entropy_with_logits"""
CHAINS = frozenset(_CHAINS.split())


def eager_is_wrong_on_cuda(name, traits):
    """Average pooling's gradient in channels-last (pytorch/pytorch#188344), and an integer's remainder by zero."""
    pools = name in ("nn.functional.avg_pool1d", "nn.functional.avg_pool2d", "nn.AvgPool1d", "nn.AvgPool2d")
    return "non-contiguous" in traits if pools else name == "__rmod__" and "float" not in traits[0]
