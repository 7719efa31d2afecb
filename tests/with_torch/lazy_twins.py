"""A lazy table under our optimizer, beside an ordinary twin under torch's."""

from functools import partial

import torch
from deferred_twins import assert_close, ids_of, table

import fastoptim.torch as ft
from fastoptim.torch.defer import _waiting

RULES = {
    "SGD": {"lr": 0.1, "weight_decay": 0.1},
    "SGD with momentum": {"lr": 0.1, "momentum": 0.9},
    "Adagrad": {"lr": 0.1},
    "RMSprop": {"momentum": 0.5},
    "Adam": {"lr": 0.01},
    "AdamW": {"lr": 0.01, "weight_decay": 0.1},
}


class Run:
    """Our optimizer on a lazy table, or torch's plain one on an ordinary table."""

    def __init__(self, ours, rule="AdamW", make=table, **options):
        self.ours, self.model, self.seed = ours, make(), 0
        self.handle = ft.defer_gradients(self.model, lazy=True) if ours else None
        kind = getattr(ft if ours else torch.optim, rule.split()[0])
        self.new_optimizer = partial(kind, **RULES.get(rule, {}) | options, foreach=False)
        self.optimizer = self.new_optimizer(self.model.parameters())

    def backward(self):
        self.seed += 1
        self.model(ids_of(self.seed)).sin().sum().backward()

    def train(self, steps=2):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            if not self.ours:
                self.model.weight.grad = self.model.weight.grad.to_dense()
            self.optimizer.step()

    def tensor(self, name):
        weight = self.model.weight
        if name in ("weight", "data"):
            return weight if name == "weight" else weight.data
        return self.optimizer.state[weight][name]

    def everything(self):
        weight = self.model.weight
        state = self.optimizer.state.get(weight, {})
        return [weight, *(state[key] for key in sorted(state) if key != "step")]

    @property
    def waits(self):
        return _waiting._hidden_of(self.model.weight) is not None


def check_runs(scenario, tolerance=1e-9, **options):
    """Runs `scenario(run)` between steps of both runs, and returns ours."""
    results = []
    for ours in (False, True):
        run = Run(ours, **options)
        run.train(3)
        assert run.waits == ours
        seen = scenario(run)
        run.train(3)
        run.waited = run.waits
        results.append([seen, run.everything()])
    assert_close(results[1], results[0], tolerance)
    return run
