import pytest
import torch

from tests.backend.support import Place

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["aten", "emulator", GPU])
def place(request):
    return Place(request.param)


@pytest.fixture(params=["emulator", GPU])
def fusing(request):
    return Place(request.param)


@pytest.fixture
def emulator():
    return Place("emulator")


@pytest.fixture(params=[GPU])
def gpu(request):
    return Place(request.param)
