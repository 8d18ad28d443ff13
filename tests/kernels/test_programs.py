import pytest
import torch

from tests.kernels.programs import PROGRAMS
from tests.kernels.support import GPU, Compiled


@pytest.mark.parametrize("target", ["evaluator", "emulator", GPU])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_runs_fused_and_matches_eager(program, target):
    torch.manual_seed(0)
    compiled = Compiled(program.fn, target)
    compiled.check(program.inputs())
    compiled.assert_all_fused()
    assert tuple(len(schedule.kernels) for schedule in compiled.schedules) == program.kernels
