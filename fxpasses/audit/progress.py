"""Says on stderr what a long audit is doing. A short one stays silent."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Announce = Callable[[str], None]
INTERVAL = 3.0  # seconds


@contextmanager
def show_progress(enabled: bool) -> Iterator[Announce]:
    stages, done, start = ["starting"], threading.Event(), time.monotonic()

    def report() -> None:
        shown = None
        while enabled and not done.wait(INTERVAL):
            if stages[-1] != shown:
                shown = stages[-1]
                print(f"fxpasses audit, {time.monotonic() - start:.0f} s: {shown}", file=sys.stderr, flush=True)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        thread.join()
