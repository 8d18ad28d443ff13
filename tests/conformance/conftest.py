"""Options of the long searches, and their counts. Without --search, each suite runs its quick seeded slice."""

import json
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

COUNTS = defaultdict(Counter)


def pytest_addoption(parser):
    group = parser.getgroup("conformance")
    group.addoption("--search", type=float, metavar="SECONDS", help="run the whole suites for about this long, or inf")
    group.addoption("--search-seed", type=int, default=0, help="chooses the samples and the programs")
    group.addoption("--search-report", metavar="FILE", help="write the counts to this JSON file")


def pytest_configure(config):
    config.addinivalue_line("markers", "search: runs only with --search")


def pytest_collection_modifyitems(config, items):
    unwanted = [item for item in items if item.get_closest_marker("search")]
    if config.getoption("search") is None and unwanted:
        items[:] = [item for item in items if not item.get_closest_marker("search")]
        config.hook.pytest_deselected(items=unwanted)


@dataclass
class Search:
    seed: int
    deadline: float
    counts: Counter

    @property
    def has_time(self):
        return time.monotonic() < self.deadline


@pytest.fixture(scope="session")
def end_of_search(request):
    return time.monotonic() + (request.config.getoption("search") or float("inf"))


@pytest.fixture
def search(request, end_of_search):
    """A test's share of the time that is left, and its counts."""
    now, items = time.monotonic(), request.session.items
    if now > end_of_search:
        pytest.skip("the search ran out of time")
    workers = getattr(request.config, "workerinput", {}).get("workercount", 1)
    # xdist's workers take the tests in no fixed order, so each assumes that the others have done as many as it has.
    request.session.searches_done = done = getattr(request.session, "searches_done", -1) + 1
    left = max(sum("search" in item.fixturenames for item in items) / workers - done, 1)
    search = Search(request.config.getoption("search_seed"), now + (end_of_search - now) / left, Counter())
    torch.manual_seed(search.seed)
    yield search
    suite = f"{request.node.originalname} on {request.node.callspec.params['target']}"
    request.node.user_properties.append(("counts", json.dumps([suite, search.counts])))
    if hasattr(request.config, "workerinput") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)  # a device fault fails every later test in this process, so let xdist start another


def pytest_runtest_logreport(report):
    if report.failed and "search" in report.keywords:  # at once, since a long search may be cut short
        print(f"\n{report.nodeid}\n{report.longreprtext[-6000:]}", flush=True)
    for name, text in report.user_properties:
        if name == "counts" and report.when == "teardown":
            suite, counts = json.loads(text)
            COUNTS[suite].update(counts)


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.getoption("search_report")) and not hasattr(config, "workerinput"):
        Path(path).write_text(json.dumps({"torch": torch.__version__, **COUNTS}, indent=1, sort_keys=True))
    for suite, counts in COUNTS.items() if config.getoption("search") else ():
        totals = ", ".join(f"{n} {name}" for name, n in sorted(counts.items()) if ":" not in name)
        terminalreporter.write_line(f"{suite}: {totals}")
