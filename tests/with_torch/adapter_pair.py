"""One of our optimizers beside torch's, over equal parameters."""

import copy
import io

import pytest
import torch
from torch.nn import Parameter

import fastoptim.torch as ft

SHAPES = [(5, 7), (33,), (), (0, 3)]
MORE_RULES = ("Adafactor", "FTRL", "LAMB", "Muon", "ScheduleFreeAdamW")  # See adapter_rules.py.
OURS = [name for name in ft.__all__ if getattr(ft, name) is not getattr(torch.optim, name, None)]
STEPPED = [name for name in ft.__all__ if hasattr(getattr(ft, name), "_spec")]
CLASSES = [name for name in STEPPED if name not in MORE_RULES]
DENSE = [name for name in CLASSES if name != "SparseAdam"]

# Each class with its defaults, and with every option that it has.
CASES = [(name, {}) for name in CLASSES] + [
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "maximize": True, "eps": 1e-3}),
    ("Adam", {"betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.1, "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("AdamW", {"amsgrad": True, "weight_decay": 0.3}),
    ("SparseAdam", {"betas": (0.8, 0.9), "eps": 1e-3, "maximize": True}),
    ("Adamax", {"betas": (0.8, 0.9), "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"momentum_decay": 0.1, "weight_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("Adadelta", {"rho": 0.7, "weight_decay": 0.1, "maximize": True}),
    ("Lion", {"betas": (0.8, 0.9), "weight_decay": 0.1, "maximize": True}),
]
every_case = pytest.mark.parametrize(
    ("name", "options"), CASES, ids=["-".join([name, *options]) for name, options in CASES]
)


class PlainLion(torch.optim.Optimizer):
    """The formula in torch's operations, since torch has no such class."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, maximize=False):
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (b1, b2), lr = group["betas"], group["lr"]
            for p in (p for p in group["params"] if p.grad is not None):
                state, g = self.state[p], -p.grad if group["maximize"] else p.grad
                m = state.get("exp_avg", torch.zeros_like(p))
                p.mul_(1 - lr * group["weight_decay"]).sub_(lr * (b1 * m + (1 - b1) * g).sign())
                state["step"] = state.get("step", torch.tensor(0.0)) + 1
                state["exp_avg"] = b2 * m + (1 - b2) * g


def torch_class(name):
    return PlainLion if name == "Lion" else getattr(torch.optim, name)


def parameters(shapes=SHAPES, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [Parameter(torch.randn(shape, dtype=dtype, generator=generator)) for shape in shapes]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, seed):
    generator = torch.Generator().manual_seed(seed + 1)
    for p in params_of(optimizer):
        # Releases of torch draw different bfloat16 numbers, and the same float32 ones.
        drawn = torch.promote_types(p.dtype, torch.float32)
        p.grad = torch.randn(p.shape, dtype=drawn, generator=generator).to(p.dtype)
        if isinstance(optimizer, torch.optim.SparseAdam):
            p.grad = p.grad.relu().to_sparse(min(p.ndim, 1))


def run(optimizer, steps, start=0):
    for seed in range(start, start + steps):
        give_gradients(optimizer, seed)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return [p.detach().clone() for p in params_of(optimizer)], state


def averages(optimizer):
    with optimizer.averaged():
        return [p.detach().clone() for p in params_of(optimizer)]


def versions(optimizer):
    return [p._version for p in params_of(optimizer)]


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def through_a_file(value):
    """The file must open without fastoptim."""
    file = io.BytesIO()
    torch.save(value, file)
    assert b"fastoptim" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=True)


class Pair:
    def __init__(self, name, options=None, make=parameters, **extras):
        self.ours = getattr(ft, name)(make(), **options or {}, **extras)
        self.theirs = torch_class(name)(make(), **options or {})
        self.steps = 0

    def __iter__(self):
        return iter((self.ours, self.theirs))

    def run(self, steps):
        for optimizer in self:
            run(optimizer, steps, self.steps)
        self.steps += steps
        return self

    def check(self, tolerance=1e-11):
        """Weights and state agree, in their keys and dtypes too."""
        ours, theirs = (snapshot(optimizer) for optimizer in self)
        # torch keeps NAdam's running product in float32.
        tolerance = max(tolerance, 1e-7 * isinstance(self.ours, ft.NAdam))
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
