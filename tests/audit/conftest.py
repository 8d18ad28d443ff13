import pytest
import torch

import fxpasses
from tests.audit.models import net


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(scope="package")
def report():
    torch.manual_seed(0)
    model, inputs, kwargs = net()
    return fxpasses.audit(model, *inputs, kwargs=kwargs, run=True)
