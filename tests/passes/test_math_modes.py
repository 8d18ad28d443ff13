import pytest
import torch
from torch import nn

from fxpasses.errors import OptionError
from fxpasses.passes import optimize

from .helpers import F16, F32, aten, calls, check, dynamo_graph, export, trace


def operand_types(gm, *targets):
    return [node.args[0].meta["val"].dtype for target in targets for node in calls(gm, target)]


@pytest.mark.parametrize(
    "math, pointwise, reduction, norm", [("fp32", F32, F32, F32), ("native", F16, F32, F32), ("half", F16, F16, F16)]
)
def test_each_mode_computes_and_accumulates_in_its_types(math, pointwise, reduction, norm):
    def fn(x, mean, var):
        return x.tanh().mean(0), torch.nn.functional.batch_norm(x, mean, var, training=True), x.cos() * mean

    inputs = torch.randn(16, 3).half(), torch.zeros(3), torch.ones(3)
    gm = optimize(trace(fn, *inputs), math=math)
    assert operand_types(gm, aten.tanh.default, aten.mean.dim, aten.var_mean.correction) == [pointwise, reduction, norm]
    assert operand_types(gm, aten.mul.Tensor)[-1] == F32  # half times fp32 is fp32 in every mode
    check(gm, fn, *inputs, precision=F16)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict({"mlp": nn.Sequential(nn.Tanh(), nn.Tanh()), "mlp2": nn.Tanh()})
        self.heads = nn.ModuleList([nn.Tanh()])

    def forward(self, x):
        return (self.heads[0](self.encoder["mlp2"](self.encoder.mlp(x))).tanh(),)


X = torch.randn(8).half()
FRONT_ENDS = {
    "symbolic_trace": lambda: torch.fx.symbolic_trace(Model()),
    "export": lambda: export(Model(), X).module(),
    "dynamo": lambda: dynamo_graph(Model(), X)[0],
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_the_innermost_named_submodule_decides(front_end):
    gm = FRONT_ENDS[front_end]()
    for math, expected in [
        ({"encoder.mlp": "native"}, [F16, F16, F32, F32, F32]),
        ({"encoder": "half", "encoder.mlp.1": "fp32"}, [F16, F32, F16, F32, F32]),
        ({"": "native", "heads": "fp32"}, [F16, F16, F16, F32, F16]),
    ]:
        optimized = optimize(gm, (X,), math=math)
        assert operand_types(optimized, aten.tanh.default) == expected
        check(optimized, Model(), X)


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(OptionError, match=r"'decoder'.*such as 'encoder'"):
        optimize(FRONT_ENDS["export"](), math={"decoder": "half"})
    with pytest.raises(OptionError, match="records no submodules"):
        optimize(trace(Model(), X), math={"encoder": "half"})
