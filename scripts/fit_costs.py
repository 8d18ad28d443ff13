"""Fit the planner's estimator to times from tune.py, and write fxpasses/cuda/fitted_costs.json.

    python scripts/fit_costs.py times.xz [more.xz ...] [--folds 3] [--refine]

It reports the regret: the time of the plan that the estimator picks, over that of the best one measured. With --folds
it also does so for regions held out from the fit. --refine starts from the present fit and stays near it, so that a few
new times are enough.
"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
import tune
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from fxpasses.cuda import estimator
from fxpasses.cuda.cost import terms

SHARPNESS = 25  # of the soft choice between plans: one that looks 4% slower is e times less likely
STEPS = 900
MEMBERS, HIDDEN = 4, 16  # the network is the mean of several, which makes one's mistakes hard to pick
DECAY, PULL = 2e-4, 1e-3  # towards zero in a new fit, and towards the present numbers in a refined one

Fit = dict[str, Any]


class Measurements:
    def __init__(self, trials: list[tune.Trial]) -> None:
        self.names = list(dict.fromkeys(trial.region for trial in trials))
        self.region = torch.tensor([self.names.index(trial.region) for trial in trials])
        self.log_us = torch.tensor([trial.measured["us"] for trial in trials]).log()
        self.excess = self.log_us - self.by_region(self.log_us, "amin")
        self.counts = estimator.counts_of([terms(trial.demand, trial.plan, trial.limits) for trial in trials])
        self.traits = [estimator.traits(trial.demand, trial.plan, trial.limits) for trial in trials]

    def by_region(self, x: Tensor, reduce: str) -> Tensor:
        return x.new_zeros(len(self.names)).scatter_reduce(0, self.region, x, reduce, include_self=False)[self.region]

    def soft_regret(self, predicted: Tensor, used: Tensor) -> Tensor:
        chance = (-SHARPNESS * (predicted - self.by_region(predicted.detach(), "amin"))).exp()
        return (used * chance / self.by_region(chance, "sum") * self.excess).sum() / len(self.names)

    def fit_weights(self, used: Tensor) -> dict[str, dict[str, float]]:
        counts = {g: {name: torch.tensor(n).float() for name, n in named.items()} for g, named in self.counts.items()}
        logs = {group: torch.full([len(named)], -1.5, requires_grad=True) for group, named in counts.items()}
        optimiser = torch.optim.Adam(logs.values(), lr=0.08)
        importance = used / (1 + 4 * self.excess)  # only the good plans have to be told apart
        for step in range(STEPS):
            weights = {group: dict(zip(named, logs[group].exp(), strict=True)) for group, named in counts.items()}
            predicted = estimator.weighted(counts, weights).log()
            error = smooth_l1_loss(predicted, self.log_us, reduction="none", beta=0.05)
            optimiser.zero_grad()
            (
                (importance * error).sum() / importance.sum() + self.soft_regret(predicted, used) * (step > 300)
            ).backward()
            optimiser.step()
        return {group: {name: rounded(w) for name, w in named.items()} for group, named in weights.items()}

    def fit(self, used: Tensor, start: Fit | None) -> tuple[Fit, Tensor]:
        """What to write, and the logarithm of each estimate."""
        weights = start["weights"] if start else self.fit_weights(used)
        base = torch.tensor(estimator.weighted(self.counts, weights)).float().log()
        x = torch.tensor(estimator.features(self.counts, weights, self.traits)).float()
        network = {name: torch.tensor(n) for name, n in start["network"].items()} if start else random_network(x)
        x = ((x - network["mean"]) / network["deviation"]).clamp(-5, 5)
        trained = [network[name].requires_grad_() for name in ("hidden", "bias", "output")]
        anchors = [numbers.detach().clone() if start else 0 for numbers in trained]
        optimiser = torch.optim.Adam(trained)
        rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, STEPS, cycle_momentum=False)
        for _ in range(STEPS):
            hidden, bias, output = ((now - anchor).square().sum() for now, anchor in zip(trained, anchors, strict=True))
            penalty = (PULL if start else DECAY) * (hidden + bias + output * MEMBERS**2)  # `output` is over MEMBERS
            optimiser.zero_grad()
            (sum(self.loss(base + own, used) for own in corrections(network, x)) + penalty).backward()
            optimiser.step()
            rate.step()
        correction = corrections(network, x).mean(0).detach()
        fitted = {"weights": weights, "network": {name: rounded(numbers) for name, numbers in network.items()}}
        return fitted, base + correction.clamp(-estimator.MAX_CORRECTION, estimator.MAX_CORRECTION)

    def loss(self, predicted: Tensor, used: Tensor) -> Tensor:
        importance, error = used / (1 + 2 * self.excess), predicted - self.log_us
        # An error that all of a region's plans share changes no choice.
        own = error - self.by_region(error * importance, "sum") / (self.by_region(importance, "sum") + 1e-9)
        each = smooth_l1_loss(own, torch.zeros_like(own), reduction="none", beta=0.05) + 0.2 * error.abs()
        return (importance * each).sum() / importance.sum() + self.soft_regret(predicted, used) / 2

    def regrets(self, predicted: Tensor) -> dict[str, float]:
        chosen = (predicted == self.by_region(predicted, "amin")).nonzero().flatten()
        return {self.names[self.region[i]]: self.excess[i].exp().item() for i in chosen}


def random_network(x: Tensor) -> dict[str, Tensor]:
    torch.manual_seed(0)
    layer, output = torch.nn.Linear(x.shape[1], MEMBERS * HIDDEN), torch.randn(MEMBERS * HIDDEN) / MEMBERS / HIDDEN
    scales = {"mean": x.mean(0), "deviation": x.std(0) + 0.02}
    return scales | {"output": output, "hidden": layer.weight.detach(), "bias": layer.bias.detach()}


def corrections(network: dict[str, Tensor], x: Tensor) -> Tensor:
    """A row for each member."""
    terms = torch.addmm(network["bias"], x, network["hidden"].T).tanh() * network["output"]
    return terms.unflatten(1, (MEMBERS, HIDDEN)).sum(2).T * MEMBERS


def rounded(x: Tensor) -> Any:
    return [rounded(row) for row in x] if x.ndim else round(x.item(), 4)


def report(label: str, regrets: dict[str, float]) -> None:
    print(f"{label}: geometric mean regret {statistics.geometric_mean(regrets.values()):.3f}; worst:")
    for name in sorted(regrets, key=regrets.__getitem__, reverse=True)[:5]:
        print(f"  {regrets[name]:.2f} {name}")


def write_fit(data: Measurements, refine: bool, folds: int) -> None:
    start = json.loads(estimator.FIT.read_text(encoding="utf-8")) if refine else None
    held_out = {}
    for fold in range(folds):
        regrets = data.regrets(data.fit(data.region % folds != fold, start)[1])
        held_out |= {name: regrets[name] for name in data.names[fold::folds]}
    if held_out:
        report("held out", held_out)
    fitted, predicted = data.fit(torch.ones_like(data.region), start)
    report(f"{len(data.region)} plans of {len(data.names)} regions", data.regrets(predicted))
    weights, network = json.dumps(fitted["weights"], indent=1), json.dumps(fitted["network"], separators=(",", ":"))
    estimator.FIT.write_text(f'{{"weights": {weights},\n"network": {network}}}\n', encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("times", type=Path, nargs="+")
    parser.add_argument("--folds", type=int, default=0)
    parser.add_argument("--refine", action="store_true")
    args = parser.parse_args()
    write_fit(Measurements([trial for path in args.times for trial in tune.read(path)]), args.refine, args.folds)


if __name__ == "__main__":
    main()
