import pytest

from tests.passes import test_docs


@pytest.mark.parametrize("page", ["../README.md", "backend.md"])
def test_examples(page):
    test_docs.test_examples_run_and_their_assertions_hold(page)
