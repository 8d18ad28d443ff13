"""Fit the planner's weights to times from tune.py, and write fxpasses/cuda/cost_weights.py.

    python scripts/fit_costs.py times.gz [more.gz ...]

It reports the regret, the time of the plan that the model picks over that of the best one measured, on regions held
out from the fit.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import tune

from fxpasses.cuda import cost, cost_weights
from fxpasses.cuda.limits import H100

FOLDS = 3
SHARPNESS = 25  # of the soft choice between plans: one that looks 4% slower is e times less likely


class Measurements:
    def __init__(self, trials: list[tune.Trial]) -> None:
        self.names = list(dict.fromkeys(trial.region for trial in trials))
        self.region = torch.tensor([self.names.index(trial.region) for trial in trials])
        self.log_us = torch.tensor([trial.measured["us"] for trial in trials], dtype=torch.float64).log()
        self.excess = self.log_us - self.by_region(self.log_us, "amin")
        terms = [cost.terms(trial.demand, trial.plan, H100) for trial in trials]
        self.counts = {
            group: {name: torch.tensor([float(t[group][name]) for t in terms], dtype=torch.float64) for name in named}
            for group, named in terms[0].items()
        }

    def by_region(self, x: torch.Tensor, reduce: str) -> torch.Tensor:
        return x.new_zeros(len(self.names)).scatter_reduce(0, self.region, x, reduce, include_self=False)[self.region]

    def fit(self, used: torch.Tensor) -> dict[str, dict[str, float]]:
        logs = {
            g: torch.full([len(named)], -1.5, dtype=torch.float64).requires_grad_() for g, named in self.counts.items()
        }

        def weights() -> dict[str, dict[str, torch.Tensor]]:
            return {group: dict(zip(named, logs[group].exp(), strict=True)) for group, named in self.counts.items()}

        optimiser = torch.optim.Adam(logs.values(), lr=0.08)
        importance = used / (1 + 4 * self.excess)  # only the good plans have to be told apart
        for step in range(900):
            predicted = cost.combine(self.counts, weights()).log()
            error = torch.nn.functional.smooth_l1_loss(predicted, self.log_us, reduction="none", beta=0.05)
            chance = (-SHARPNESS * (predicted - self.by_region(predicted.detach(), "amin"))).exp()
            regret = (used * chance / self.by_region(chance, "sum") * self.excess).sum() / len(self.names)
            optimiser.zero_grad()
            ((importance * error).sum() / importance.sum() + regret * (step > 300)).backward()
            optimiser.step()
        return {
            group: {name: float(f"{w.item():.3g}") for name, w in named.items()} for group, named in weights().items()
        }

    def regrets(self, weights: dict[str, dict[str, float]]) -> dict[str, float]:
        predicted = cost.combine(self.counts, weights)
        chosen = (predicted == self.by_region(predicted, "amin")).nonzero().flatten()
        return {self.names[self.region[i]]: self.excess[i].exp().item() for i in chosen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("times", type=Path, nargs="+")
    data = Measurements([trial for path in parser.parse_args().times for trial in tune.read(path)])
    held_out = {}
    for fold in range(FOLDS):
        regrets = data.regrets(data.fit(data.region % FOLDS != fold))
        held_out |= {name: regrets[name] for name in data.names[fold::FOLDS]}
    weights = data.fit(torch.ones_like(data.region))
    for label, regrets in (("held out", held_out), ("fitted", data.regrets(weights))):
        print(f"{label}: geometric mean regret {np.exp(np.log(list(regrets.values())).mean()):.3f}; worst:")
        for name in sorted(regrets, key=regrets.__getitem__, reverse=True)[:8]:
            print(f"  {regrets[name]:.2f} {name}")
    text = json.dumps(weights, indent=4).replace("\n    }", ",\n    }").replace("}\n}", "},\n}")
    header = '"""Microseconds for each count in cost.py, on an H100. Written by scripts/fit_costs.py."""'
    Path(cost_weights.__file__).write_text(f"{header}\n\nWEIGHTS: dict[str, dict[str, float]] = {text}\n")


if __name__ == "__main__":
    main()
