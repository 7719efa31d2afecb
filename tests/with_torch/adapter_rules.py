"""Builds the rules that `adapter_pair.CASES` leaves out, and the classes that they follow.

They are Adafactor, Muon, FTRL, LAMB, schedule-free AdamW and row-wise Adagrad.
"""

import pytest
import schedulefree
import torch
from adapter_pair import parameters

import fastoptim.torch as ft

RANKS = [(5, 7), (33,), (), (2, 3, 4), (3, 2, 1, 5), (70, 1)]
MATRICES = [(6, 20), (20, 6), (9, 9), (1, 5)]
RULES = {
    "Adafactor": {"weight_decay": 0.1},
    "Muon": {"lr": 0.01},
    "FTRL": {"l1": 0.3, "l2": 0.5},
    "LAMB": {"weight_decay": 0.1},
    "ScheduleFreeAdamW": {"warmup_steps": 3, "weight_decay": 0.1},
    "Adagrad": {"rowwise": True, "initial_accumulator_value": 0.1},
}
ORIGINALS = {
    "Adafactor": torch.optim.Adafactor,
    "Muon": torch.optim.Muon,
    "ScheduleFreeAdamW": schedulefree.AdamWScheduleFree,
}
every_rule = pytest.mark.parametrize("name", RULES)


def build(name, params=None, module=ft, dtype=torch.float64, **options):
    kind = ORIGINALS[name] if module is None else getattr(module, name)
    params = params or parameters(MATRICES if name == "Muon" else RANKS, dtype)
    optimizer = kind(params, **RULES[name] | options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def assert_close(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def settings_of(optimizer):
    return optimizer.state_dict()["param_groups"]
