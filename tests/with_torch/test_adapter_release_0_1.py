"""State dicts that release 0.1.0 saved open whole, and train on as they did there."""

from pathlib import Path

import pytest
import torch
from adapter_pair import CLASSES, assert_same_bits, parameters, params_of, run, snapshot
from torch.nn import Parameter

import fastoptim.torch as ft

FILE = Path(__file__).parents[1] / "data" / "torch" / "state_dicts_0_1.pt"
SHAPES = [(4, 8), (9,)]
EXTRAS = {"clip_norm": 0.5, "nonfinite": "skip", "seed": 7}
NARROW = {"state_dtype": "bfloat16"}

# The class, the weights' dtype, and the keywords.
RUNS = {name: (name, torch.float32, EXTRAS) for name in CLASSES if name != "SGD"} | {
    "no extras": ("AdamW", torch.float64, {"amsgrad": True}),
    "SGD": ("SGD", torch.float32, {"momentum": 0.9, "dampening": 0.5, **EXTRAS}),
    "bfloat16 state": ("AdamW", torch.float32, EXTRAS | NARROW),
    "bfloat16 weights": ("Adam", torch.bfloat16, EXTRAS),
    "bfloat16 NAdam": ("NAdam", torch.bfloat16, EXTRAS | NARROW),
    "bfloat16 SGD": ("SGD", torch.bfloat16, EXTRAS),
    "bfloat16 momentum": ("SGD", torch.float32, {"momentum": 0.9, **EXTRAS, **NARROW}),
}


def write():
    """Run once, with 0.1.0: see the README in tests/data."""
    records = {}
    for title, (name, dtype, options) in RUNS.items():
        optimizer = run(getattr(ft, name)(parameters(SHAPES, dtype), lr=0.25, **options), 3)
        weights, state = snapshot(optimizer)
        saved = optimizer.state_dict() | {"state": state}
        records[title] = weights, saved, snapshot(run(optimizer, 3, start=3))
    torch.save(records, FILE)


@pytest.mark.parametrize("title", RUNS)
def test_opens_whole_and_trains_on(title):
    weights, saved, later = torch.load(FILE, weights_only=True)[title]
    name, dtype, options = RUNS[title]
    optimizer = getattr(ft, name)([Parameter(w.clone()) for w in weights])
    optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), (weights, saved["state"]))
    assert optimizer.param_groups[0].items() >= (options | {"lr": 0.25}).items()

    run(optimizer, 3, start=3)
    if dtype is torch.bfloat16 or "state_dtype" in options:  # The random bits differ.
        torch.testing.assert_close(snapshot(optimizer), later, rtol=0.03, atol=0.01)
        assert not torch.allclose(params_of(optimizer)[0], weights[0], rtol=0.03, atol=0.01)
    else:
        torch.testing.assert_close(snapshot(optimizer), later, rtol=1e-5, atol=1e-6)


def test_its_defaults_neither_turn_an_option_off_nor_are_saved_again():
    weights, saved, _ = torch.load(FILE, weights_only=True)["no extras"]
    plain, given = ft.AdamW(weights), ft.AdamW(weights, **EXTRAS, **NARROW)
    for optimizer in (plain, given):
        optimizer.load_state_dict(saved)
    assert plain.param_groups[0].keys() == torch.optim.AdamW(weights).param_groups[0].keys()
    assert given.param_groups[0].items() >= (EXTRAS | NARROW).items()
