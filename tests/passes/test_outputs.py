import pytest
import torch

from fxpasses.errors import GraphError, OptionError, OutputDtypeError
from fxpasses.passes import CancelCasts, EnforceOutputDtypes, PromoteHalfOps, records_of

from .helpers import BF16, F16, F32, aten, calls, check, export, run, trace

X = torch.randn(2, 3, 4, 5).half()


def nested(x):
    return {"logits": x * 2, "rest": (x.argmax(), [x.float().sum(), None])}


def dtypes_of(result):
    return result["logits"].dtype, result["rest"][0].dtype, result["rest"][1][0].dtype


FRONT_ENDS = {
    "make_fx": lambda: trace(nested, X),
    "export": lambda: export(nested, X).module(),
    "symbolic_trace": lambda: torch.fx.symbolic_trace(nested),
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(
    "dtypes, expected",
    [
        (BF16, (BF16, torch.int64, BF16)),
        ([F32, None, F16, None], (F32, torch.int64, F16)),
        ({"rest": (torch.int32, [None, None]), "logits": F32}, (F32, torch.int32, F32)),
    ],
    ids=["one", "flat", "nested"],
)
def test_explicit_dtypes(front_end, dtypes, expected):
    enforce = EnforceOutputDtypes(dtypes, example_inputs=(X,))
    gm, modified = enforce(FRONT_ENDS[front_end]())
    assert modified and dtypes_of(gm(X)) == dtypes_of(run(gm, X)) == expected
    assert not enforce(gm).modified and not EnforceOutputDtypes()(gm).modified


def drop_last_cast(gm):
    """What a careless pass does. It leaves the metadata of the later nodes stale too."""
    cast = calls(gm, aten._to_copy.default)[-1]
    cast.replace_all_uses_with(cast.args[0])
    gm.graph.erase_node(cast)
    gm.recompile()


def doubled(x):
    return (x * 2).transpose(0, 1)


def test_repairs_what_another_pass_broke():
    gm = PromoteHalfOps()(trace(doubled, X)).graph_module
    drop_last_cast(gm)
    assert gm(X).dtype == F32
    assert EnforceOutputDtypes()(gm).modified
    check(gm, doubled, X)
    (record,) = records_of(gm).outputs
    assert (record.expected, record.delivered, record.repair) == (F16, F16, "is torch.float32, not torch.float16")


def test_repairs_strides_of_nodes_without_metadata():
    gm = trace(doubled, X)
    enforce = EnforceOutputDtypes.like(gm)
    output = gm.graph.output_node()
    with gm.graph.inserting_before(output):
        packed = gm.graph.call_function(aten.clone.default, output.args[:1], {"memory_format": torch.contiguous_format})
    output.args = (packed,)
    assert enforce(gm).modified
    check(gm, doubled, X)


def test_raises_with_the_output_and_the_node():
    gm = trace(nested, X)
    before = gm.code
    with pytest.raises(
        OutputDtypeError, match=r"output\['logits'\] \(node 'mul'\) is torch.float16, not torch.float32"
    ):
        EnforceOutputDtypes(F32, on_mismatch="raise")(gm)
    assert gm.graph.python_code("self").src == before
    assert not EnforceOutputDtypes([F16, None, F32, None], on_mismatch="raise")(gm).modified


def test_its_cast_is_never_cancelled():
    gm = EnforceOutputDtypes(F32)(PromoteHalfOps()(trace(doubled, X / 3)).graph_module).graph_module
    assert not CancelCasts()(gm).modified


@pytest.mark.parametrize(
    "dtypes, error, message",
    [
        ([F16], OptionError, "1 dtypes do not match the graph's 4 outputs"),
        ({"a": F16, "b": F16, "c": F16, "d": None}, OptionError, "do not match"),
        ([F32, None, None, F16], GraphError, r"output\['rest'\]\[1\]\[1\] is not a tensor"),
        (["float16"], OptionError, "'float16' is not a dtype"),
    ],
)
def test_bad_dtypes_change_nothing(dtypes, error, message):
    gm = trace(nested, X)
    before = str(gm.graph)
    with pytest.raises(error, match=message):
        EnforceOutputDtypes(dtypes)(gm)
    assert str(gm.graph) == before
