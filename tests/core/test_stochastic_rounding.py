"""Stochastic rounding to bfloat16 has no bias and no pattern.

Each statistic is a z-score, and each is also shown to reject rounding to nearest.
"""

import itertools

import numpy as np
import pytest
from array_cases import bfloat16, widened
from optimizer_table import slots_of

import fastoptim as fo

N = 2**16
SPACING = 2.0**-7  # of bfloat16 between 1 and 2
LIMIT = 5  # Chance exceeds it once in two million times.


def rounded_up_by_kernel(chance, count=0, name="p", seed=0, size=N):
    """One step that takes weights, m, v and v_max to `1 + chance * SPACING`. Which went up?"""
    p = np.ones(size, bfloat16)
    # With g = 1 + d, these settings take each of the four to 1 + d/2 in size.
    d = 2 * chance * SPACING
    opt = fo.Adam(
        {name: p},
        lr=d / 2 / np.sqrt(1 + d / 2),
        betas=(0.5, 1 - 1 / (4 + 2 * d)),
        amsgrad=True,
        bias_correction=False,
        state_dtype="bfloat16",
        seed=seed,
        maximize=True,
    )
    snapshot = opt.state_dict()
    entry = snapshot["state"][name]
    entry["count"] = count
    for slot, value in {"m": -1, "v": 1, "v_max": 1}.items():
        entry[slot].view(bfloat16)[...] = value
    opt.load_state_dict(snapshot)
    opt.step({name: np.full(size, 1 + d, np.float32)})
    stored = {"p": p, **slots_of(opt.state_dict()["state"][name])}
    ups = {role: (abs(widened(array)) - 1) / SPACING for role, array in stored.items()}
    assert all(((up == 0) | (up == 1)).all() for up in ups.values()), "not a neighbouring value"
    return ups


def rounded_up_to_nearest(chance, size=N, **_):
    up = (widened(np.full(size, 1 + chance * SPACING).astype(bfloat16)) - 1) / SPACING
    return dict.fromkeys(["p", "m", "v", "v_max"], up)


def standardized(up, chance):
    return (up - chance) / np.sqrt(chance * (1 - chance))


def z_score(terms):
    """For terms that should be uncorrelated, with mean 0 and variance 1."""
    return abs(terms.sum()) / np.sqrt(terms.size)


def correlations(pairs_of_runs, rounded_up):
    """Between every array of one run and every array of another."""
    for settings in pairs_of_runs:
        for chance in (0.1, 0.5):
            first, second = (rounded_up(chance, **s).values() for s in settings)
            for a, b in itertools.product(first, second):
                yield z_score(standardized(a, chance) * standardized(b, chance))


def bias(rounded_up):
    for chance in (1 / 512, 0.1, 0.25, 0.5, 0.7, 511 / 512):
        for up in rounded_up(chance, size=4 * N).values():
            yield z_score(standardized(up, chance))


def bias_of_single_elements(rounded_up):
    """Over many steps, each element's own share of ups has the binomial spread."""
    steps = [rounded_up(0.3, count=count, size=1024) for count in range(256)]
    for role in steps[0]:
        z = sum(standardized(step[role], 0.3) for step in steps) / np.sqrt(len(steps))
        yield z_score((z**2 - 1) / np.sqrt(2))


def between_steps(rounded_up):
    counts = [(0, 1), (1, 2), (0, 2), (5, 5 + 2**16), (5, 5 + 2**32)]
    return correlations([({"count": a}, {"count": b}) for a, b in counts], rounded_up)


def between_parameters(rounded_up):
    names = [("0", "1"), ("layers/1/W", "layers/2/W"), ("ab", "ba")]
    return correlations([({"name": a}, {"name": b}) for a, b in names], rounded_up)


def between_seeds(rounded_up):
    pairs = [({"seed": 0}, {"seed": seed}) for seed in (1, 2**32, 2**63)]
    return correlations([*pairs, ({"seed": 1}, {"count": 1})], rounded_up)


def between_moments_and_weights(rounded_up):
    for chance in (0.02, 0.1, 0.5, 0.9):
        for a, b in itertools.combinations(rounded_up(chance, size=4 * N).values(), 2):
            yield z_score(standardized(a, chance) * standardized(b, chance))


def between_neighbours(rounded_up):
    for chance in (0.1, 0.5):
        for up in rounded_up(chance, size=2 * N).values():
            x = standardized(up, chance)
            for lag in (1, 2, 3, 4, 5, 8, 13, 16, 32, 64, 768, 1024, 8192, N):
                yield z_score(x[lag:] * x[:-lag])


each_statistic = pytest.mark.parametrize(
    "statistic",
    [
        bias,
        bias_of_single_elements,
        between_steps,
        between_parameters,
        between_seeds,
        between_moments_and_weights,
        between_neighbours,
    ],
)


@each_statistic
def test_kernels_pass(statistic):
    assert max(statistic(rounded_up_by_kernel)) < LIMIT


@each_statistic
def test_rounding_to_nearest_fails(statistic):
    assert any(z > 10 * LIMIT for z in statistic(rounded_up_to_nearest))
