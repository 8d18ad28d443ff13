"""Plot bandwidth against input size from the JSON files of measure.py and sweep.py.

    python scripts/plot.py measure.json sweep.json --output docs/bandwidth.png

Bandwidth is the bytes that a workload must move (each input once, each output once) over its device time.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

MARKERS = "xs^ov"


def plot(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, backend in enumerate(dict.fromkeys(r["backend"] for r in rows)):
        mine = [r for r in rows if r["backend"] == backend]
        sizes, rates = [r["input_bytes"] / 1e6 for r in mine], [r["moved_bytes"] / r["gpu_us"] / 1e6 for r in mine]
        axes.scatter(sizes, rates, s=24, alpha=0.8, marker=MARKERS[index % len(MARKERS)], label=backend)
    copy_rate = rows[0]["moved_bytes"] / rows[0]["floor_us"] / 1e6
    axes.axhline(copy_rate, color="gray", linestyle="--", label="device copy")
    axes.set(xscale="log", xlabel="input size (MB)", ylabel="bandwidth (TB/s)", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("bandwidth.png"))
    args = parser.parse_args()
    rows = [row for path in args.results for row in json.loads(path.read_text())]
    rows = [row for row in rows if "failed" not in row and row["family"] != "latency"]
    if not rows:
        raise SystemExit("these files hold no timed row outside the latency family")
    plot(rows).savefig(args.output, dpi=120)


if __name__ == "__main__":
    main()
