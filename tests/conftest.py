import gc

import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_configure():
    gc.set_threshold(200_000)  # tracing makes garbage fast, and a collection may walk all that torch has imported
