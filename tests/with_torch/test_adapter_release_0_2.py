"""State dicts that release 0.2.0 saved open whole, and train on as they did there."""

import copy
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from adapter_pair import params_of, through_a_file
from saved_runs import SAVED_AT, STEPS, assert_same_outcome, gradient, weights
from torch.nn import Parameter

import fastoptim as fo
import fastoptim.torch as ft

FILE = Path(__file__).parents[1] / "data" / "torch" / "state_dicts_0_2.pt"
SHAPES = [(6, 12), (5, 2)]


class Run(NamedTuple):
    rule: str
    options: dict
    tolerance: float = 0
    dtype: torch.dtype = torch.float32
    sparse: bool = False
    idle: range = range(0)  # The steps in which the second parameter has no gradient.
    before_saving: object = None  # A function of the optimizer.

    def build(self, **options):
        params = [Parameter(torch.from_numpy(weights(shape)).to(self.dtype)) for shape in SHAPES]
        return getattr(ft, self.rule)(params, **options)

    def train(self, optimizer, steps):
        for k in steps:
            if hasattr(optimizer, "train"):
                optimizer.train()
            for p in params_of(optimizer):
                p.grad = torch.from_numpy(gradient(p.detach().double().numpy(), k)).to(p.dtype)
                if self.sparse:  # The last row never has a gradient.
                    p.grad[[row for row in range(len(p)) if row not in (k % 3, k % 4)]] = 0
                    p.grad = p.grad.to_sparse(1)
            if k in self.idle:
                params_of(optimizer)[1].grad = None
            optimizer.step()


def change_ema(optimizer):
    optimizer.param_groups[0]["ema"] = 0.5


# An average that was put off may take its steps one by one or all at once, and schedule-free may
# keep its second sequence in another form. The other runs have 0.2.0's bits.
EMA, PUT_OFF = {"ema": 0.8}, 5e-7
RUNS = {
    "ema": Run("AdamW", EMA),
    "ema, bfloat16": Run("AdamW", EMA | {"state_dtype": "bfloat16"}, dtype=torch.bfloat16),
    "ema, sparse": Run("SparseAdam", EMA, PUT_OFF, sparse=True),
    "ema, sparse and idle": Run("SGD", EMA, PUT_OFF, sparse=True, idle=range(3, 9)),
    "ema, row-wise": Run("Adagrad", EMA | {"rowwise": True}, PUT_OFF, sparse=True),
    "ema, idle": Run("SGD", EMA | {"momentum": 0.9}, PUT_OFF, idle=range(3, 9)),
    "ema, late": Run("Adam", EMA, PUT_OFF, idle=range(2)),
    "ema, not started": Run("Adagrad", EMA, PUT_OFF, idle=range(9)),
    "ema, just changed": Run("Adam", EMA, PUT_OFF, idle=range(3, 9), before_saving=change_ema),
    "ema, sparse, just changed": Run(
        "Adagrad", EMA, PUT_OFF, sparse=True, before_saving=change_ema
    ),
    "int8": Run("AdamW", {"state_dtype": "int8", "seed": 7}),
    "int8, sparse": Run("SparseAdam", {"state_dtype": "int8"}, sparse=True),
    "Adafactor": Run("Adafactor", {"clip_norm": 2.0}),
    "LAMB": Run("LAMB", {"weight_decay": 0.1}),
    "Muon": Run("Muon", {}),
} | {
    f"schedule-free, {dtype}, {mode}": Run(
        "ScheduleFreeAdamW",
        {"warmup_steps": 3, "weight_decay": 0.1},
        tolerance,
        getattr(torch, dtype),
        before_saving=getattr(ft.ScheduleFreeAdamW, mode),
    )
    for dtype, tolerance in (("float32", 2e-6), ("bfloat16", 0.03))
    for mode in ("train", "eval")
}


def outcome(optimizer):
    """The weights for training, and then any average of them."""

    def now():
        return [p.detach().double().flatten() for p in params_of(optimizer)]

    if hasattr(optimizer, "train"):
        optimizer.train()
        found = now()
        optimizer.eval()
        return torch.cat(found + now())
    found = now()
    if optimizer.param_groups[0].get("ema"):
        with optimizer.averaged():
            found += now()
    return torch.cat(found)


def write():
    """Run once, with 0.2.0: see the README in tests/data."""
    assert fo.__version__ == "0.2.0"
    records = {}
    for title, run in RUNS.items():
        outcomes = {}
        for until in (SAVED_AT, STEPS):
            optimizer = run.build(lr=0.1, **run.options)
            run.train(optimizer, range(SAVED_AT))
            if run.before_saving:
                run.before_saving(optimizer)
            saved = copy.deepcopy(
                ([p.detach() for p in params_of(optimizer)], optimizer.state_dict())
            )
            run.train(optimizer, range(SAVED_AT, until))
            outcomes[until] = outcome(optimizer).float()
        records[title] = *saved, outcomes
    torch.save(records, FILE)


@pytest.fixture(scope="module")
def records():
    return torch.load(FILE, weights_only=True)


def restored(run, saved_weights, state_dict, weights_first):
    """The optimizer has its defaults, so every setting must come from the dict."""
    optimizer = run.build()
    if not weights_first:
        optimizer.load_state_dict(state_dict)
    for p, saved in zip(params_of(optimizer), saved_weights, strict=True):
        p.detach().copy_(saved)
    if weights_first:
        optimizer.load_state_dict(state_dict)
    return optimizer


@pytest.mark.parametrize("title", RUNS)
@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("until", [SAVED_AT, STEPS])
def test_a_run_goes_on_as_it_did_in_0_2_0(records, title, weights_first, saved_again, until):
    run, (saved_weights, state_dict, outcomes) = RUNS[title], copy.deepcopy(records[title])
    optimizer = restored(run, saved_weights, state_dict, weights_first)
    if saved_again:
        optimizer = restored(
            run, saved_weights, through_a_file(optimizer.state_dict()), weights_first
        )
    run.train(optimizer, range(SAVED_AT, until))
    is_narrow = "int8" in title or "bfloat16" in title
    assert_same_outcome(
        outcome(optimizer).numpy(), outcomes[until].numpy(), run.tolerance, is_narrow
    )


@pytest.mark.parametrize("title", RUNS)
def test_the_weights_and_settings_alone_would_not_pass(records, title):
    run, (saved_weights, _, outcomes) = RUNS[title], records[title]
    optimizer = restored(run, saved_weights, run.build(lr=0.1, **run.options).state_dict(), True)
    run.train(optimizer, range(SAVED_AT, STEPS))
    assert (outcome(optimizer) - outcomes[STEPS]).abs().max() > max(0.01, 2 * run.tolerance)
