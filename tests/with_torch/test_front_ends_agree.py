"""The NumPy classes and the torch adapter go through the same random run, and must agree.

Other tests hold each front end to the formulas. This one finds a difference in what the two do
around the step: idle parameters, averages, changed settings, and resuming.
"""

import contextlib
import io
from typing import NamedTuple

import numpy as np
import pytest
import torch
from adapter_pair import through_a_file

import fastoptim as fo
import fastoptim.torch as ft

SHAPES = {"table": (9, 8), "matrix": (4, 6), "last": (7,)}
MOVES = 60


class Rule(NamedTuple):
    name: str
    options: dict  # For both front ends. A run changes those that `SETTINGS` lists.
    rows: float = 0  # The share of gradients that are sparse.


DECAY, BETAS = {"weight_decay": 0.1}, {"betas": (0.9, 0.99)}
RULES = {
    "SGD": Rule("SGD", {}, rows=0.6),
    "momentum": Rule("SGD", {"momentum": 0.9, "dampening": 0.25, "maximize": True} | DECAY),
    "Nesterov": Rule("SGD", {"momentum": 0.9, "nesterov": True}),
    "Adagrad": Rule("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}, rows=0.6),
    "row-wise Adagrad": Rule("Adagrad", {"rowwise": True} | DECAY, rows=0.6),
    "FTRL": Rule("FTRL", {"beta": 0.5, "l1": 0.3, "l2": 0.2}, rows=0.6),
    "RMSprop": Rule("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True} | DECAY),
    "Adam": Rule("Adam", {"amsgrad": True, "eps": 1e-3} | BETAS | DECAY),
    "SparseAdam": Rule("SparseAdam", BETAS, rows=1),
    "Adadelta": Rule("Adadelta", {"rho": 0.9, "eps": 1e-3} | DECAY),
    "Adafactor": Rule("Adafactor", DECAY),
    "Muon": Rule("Muon", {"momentum": 0.9} | DECAY),
    **{
        name: Rule(name, BETAS | DECAY)
        for name in ("AdamW", "Adamax", "NAdam", "RAdam", "Lion", "LAMB", "ScheduleFreeAdamW")
    },
}
SETTINGS = {
    "lr": [0, 0.003, 0.01, 0.03],
    "clip_norm": [None, 2.0, 1e3],
    "clip_value": [None, 0.5],
    "ema": [0.5, 0.9, 0.99],
    "weight_decay": [0, 0.3],
    "betas": [(0.5, 0.9), (0.8, 0.999)],
    "momentum": [0.5, 0.8],
    "alpha": [0.8, 0.95],
    "rho": [0.5, 0.95],
    "eps": [1e-2, 1e-5],
}


class NumpyEnd:
    def __init__(self, rule, weights, settings, frozen):
        self.weights = {name: array.copy() for name, array in weights.items()}
        if rule.name == "SparseAdam":
            self.opt = fo.Adam(self.weights, **settings, eps_mode="uncorrected")
        else:
            self.opt = getattr(fo, rule.name)(self.weights, **settings)
        self.freeze(frozen)

    def freeze(self, names):
        self.opt.groups = [
            fo.Group("last", lr_scale=0.5),
            *(fo.Group(n, frozen=True) for n in names),
        ]

    def change(self, key, value):
        setattr(self.opt, key, value)

    def step(self, grads):
        self.opt.step({n: fo.Rows(*g) if isinstance(g, tuple) else g for n, g in grads.items()})

    def averaged(self):
        return self.opt.averaged()

    def resume_from(self, other):
        other.opt.save(file := io.BytesIO())
        self.opt.load(io.BytesIO(file.getvalue()))


class TorchEnd:
    def __init__(self, rule, weights, settings, frozen):
        self.params = {n: torch.nn.Parameter(torch.tensor(array)) for n, array in weights.items()}
        self.weights = {name: p.detach().numpy() for name, p in self.params.items()}
        *first, last = self.params.items()
        groups = [{"params": first}, {"params": [last]}]
        self.opt = getattr(ft, rule.name)(groups, **settings | {"lr": 1})
        self.change("lr", settings["lr"])
        self.has_modes = hasattr(self.opt, "train")
        if self.has_modes:
            self.opt.train()
        self.freeze(frozen)

    def freeze(self, names):
        for name, p in self.params.items():
            p.requires_grad_(name not in names)

    def change(self, key, value):
        first, last = self.opt.param_groups
        first[key], last[key] = value, 0.5 * value if key == "lr" else value

    def step(self, grads):
        for name, p in self.params.items():
            g = grads[name]
            if g is None or not p.requires_grad:
                p.grad = None
            elif isinstance(g, tuple):
                p.grad = torch.sparse_coo_tensor(g[0][None], g[1], p.shape, check_invariants=True)
            else:
                p.grad = torch.tensor(g)
        self.opt.step()

    @contextlib.contextmanager
    def averaged(self):
        if self.has_modes:
            self.opt.eval()
            yield
            self.opt.train()
        else:
            with self.opt.averaged():
                yield

    def resume_from(self, other):
        for name, array in self.weights.items():
            array[...] = other.weights[name]
        self.opt.load_state_dict(through_a_file(other.opt.state_dict()))


class Scenario:
    """Each move does the same to both front ends. `log` is shown when they disagree."""

    def __init__(self, rule, dtype, state_dtype, seed):
        self.rule, self.dtype, self.rng = rule, dtype, np.random.default_rng(seed)
        # Schedule-free counts by group in torch and by parameter in NumPy, so none may idle.
        self.may_idle = rule.name != "ScheduleFreeAdamW"
        self.shapes = SHAPES | ({"last": (7, 3)} if rule.name == "Muon" else {})
        self.settings = rule.options | {"lr": 0.01, "clip_norm": None, "clip_value": None}
        self.settings |= {"nonfinite": "skip", "state_dtype": state_dtype}
        self.settings |= {"ema": 0.9} if self.may_idle else {}
        self.frozen, self.log = set(), []
        self.ends = self.build()
        self.rounding = {np.float64: 1e-12, np.float32: 2e-6}[dtype]
        # Narrow state is rounded with other random bits in torch, so each step differs a little.
        self.share = {None: 0, "bfloat16": 0.02, "int8": 0.25}[state_dtype]
        if rule.name == "NAdam":  # torch keeps its running product in float32.
            self.share += 1e-6
        if rule.name == "Muon":  # Its iteration magnifies the noise in weak directions.
            self.share *= 3
        self.distance = dict.fromkeys(self.shapes, 0.0)

    def build(self):
        weights = {name: self.normal(shape) for name, shape in self.shapes.items()}
        return [end(self.rule, weights, self.settings, self.frozen) for end in (NumpyEnd, TorchEnd)]

    def normal(self, shape):
        return self.rng.normal(size=shape).astype(self.dtype)

    def pick(self, choices):
        return list(choices)[self.rng.integers(len(choices))]

    def gradient(self, shape):
        if self.may_idle and self.rng.random() < 0.3:
            return None
        if self.rng.random() < self.rule.rows:
            return self.rng.integers(shape[0], size=4), self.normal((4, *shape[1:]))
        return self.normal(shape)

    def step(self, poison=None):
        grads = {name: self.gradient(shape) for name, shape in self.shapes.items()}
        if poison and (g := grads[self.pick(grads)]) is not None:
            (g[1] if isinstance(g, tuple) else g).flat[-1] = poison
        before = {name: array.copy() for name, array in self.ends[0].weights.items()}
        skipped = [end.opt.skipped_steps for end in self.ends]
        for end in self.ends:
            end.step(grads)
        assert len({e.opt.skipped_steps - n for e, n in zip(self.ends, skipped, strict=True)}) == 1
        for name, array in self.ends[0].weights.items():
            self.distance[name] += np.linalg.norm(array - before[name])
        return {name: g[0] if isinstance(g, tuple) else g is not None for name, g in grads.items()}

    def nonfinite_step(self):
        return self.step(self.pick([np.nan, np.inf]))

    def change(self):
        key = self.pick([key for key in SETTINGS if key in self.settings])
        value = self.pick(SETTINGS[key])
        if key == "betas" and self.rule.name == "ScheduleFreeAdamW":  # The first cannot change.
            value = (self.settings[key][0], value[1])
        self.settings[key] = value
        for end in self.ends:
            end.change(key, value)
        return key, value

    def freeze_or_thaw(self):
        self.frozen ^= {self.pick(self.shapes)} if self.may_idle else set()
        for end in self.ends:
            end.freeze(self.frozen)
        return sorted(self.frozen)

    def edit(self):
        name = self.pick(self.shapes)
        values = self.normal(self.shapes[name])
        for end in self.ends:
            end.weights[name][...] = values
        return name

    def resume(self):
        """New optimizers, on other weights, load what the old ones save."""
        old, self.ends = self.ends, self.build()
        for new_end, old_end in zip(self.ends, old, strict=True):
            new_end.resume_from(old_end)

    def averages(self):
        with self.ends[0].averaged(), self.ends[1].averaged():
            self.compare("average")

    def compare(self, what):
        for name in self.shapes:
            ours, torchs = (end.weights[name] for end in self.ends)
            allowed = self.rounding * np.linalg.norm(ours) + self.share * self.distance[name]
            story = "\n".join(self.log)
            assert np.linalg.norm(ours - torchs) <= allowed, f"the {what} of {name} after\n{story}"

    def run(self):
        moves = [self.step] * 8 + [self.change] * 3 + [self.averages] * 2
        moves += [self.nonfinite_step, self.freeze_or_thaw, self.edit, self.resume]
        for move in [self.step, *(self.pick(moves) for _ in range(MOVES)), self.averages]:
            self.log.append(f"{move.__name__} {move() or ''}")
            self.compare("weights")
        assert sum(self.distance.values()) > 0


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "runs"),
    [
        (np.float64, None, 4),
        (np.float32, None, 1),
        (np.float32, "bfloat16", 1),
        (np.float32, "int8", 1),
    ],
)
def test_a_random_run_is_the_same_in_both(rule, dtype, state_dtype, runs):
    for run in range(runs):
        Scenario(RULES[rule], dtype, state_dtype, [run, *f"{rule}{state_dtype}".encode()]).run()
