"""Changes below the spacing of the stored numbers still add up, as they would in float64."""

import numpy as np
import pytest
from array_cases import bfloat16, widened

import fastoptim as fo

DECOUPLED = [
    (fo.AdamW, {}),
    (fo.Lion, {}),
    (fo.NAdam, {"decoupled_weight_decay": True}),
    (fo.RAdam, {"decoupled_weight_decay": True}),
]


@pytest.mark.parametrize(("cls", "options"), DECOUPLED)
@pytest.mark.parametrize("noise", [1, 0], ids=["noisy gradients", "zero gradients"])
@pytest.mark.parametrize("weight_decay", [1e-3, 1e-2])
def test_small_decay_shrinks_the_weights(cls, options, noise, weight_decay):
    rng = np.random.default_rng(0)
    start = rng.uniform(0.5, 2, 1024).astype(np.float32)
    grads = noise * rng.normal(size=(3000, 1024)).astype(np.float32)

    def trained(dtype, weight_decay):
        p = start.astype(dtype)
        opt = cls(p, lr=1e-5, weight_decay=weight_decay, **options)
        for g in grads:
            opt.step(g)
        return p

    undecayed = trained(np.float64, 0)
    shrunk = [np.mean(undecayed - trained(t, weight_decay)) for t in (np.float32, np.float64)]
    assert shrunk[0] == pytest.approx(shrunk[1], rel=0.03)
    assert shrunk[1] == pytest.approx(3000e-5 * weight_decay * start.mean(), rel=0.01)


def test_decay_leaves_an_infinite_weight_infinite():
    p = np.float32([-np.inf, 1])
    fo.AdamW(p).step(np.zeros(2))
    assert p[0] == -np.inf


@pytest.mark.parametrize(("size", "steps_each"), [(20_000, 1), (20_000, 5), (300, 5), (300, 500)])
def test_new_optimizers_do_not_repeat_the_draws(steps_each, size):
    p, g = np.ones(size, bfloat16), np.ones(size, np.float32)
    for _ in range(500 // steps_each):
        opt = fo.SGD(p, lr=1e-4)
        for _ in range(steps_each):
            opt.step(g)
    # 500 draws, each of which takes 2^-8 with the chance 1e-4 / 2^-8.
    spread = 2**-8 * np.sqrt(500 * 0.0256 * (1 - 0.0256))
    assert widened(p).mean() == pytest.approx(0.95, abs=5 * spread / np.sqrt(size))
    assert widened(p).std() == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize("differing", ["one weight", "weights", "gradients"])
def test_optimizers_side_by_side_draw_apart_where_their_data_differ(differing):
    def went_down(p, g):
        p, before = p.astype(bfloat16), p
        fo.SGD(p, lr=2**-8).step(g)
        return widened(p) < before

    p, g = np.full(2**14, 1.5), np.ones(2**14, np.float32)
    other_p = p + {"one weight": 0.25 * (np.arange(p.size) == 999), "weights": 0.25}.get(
        differing, 0
    )
    other_g = g + np.float32(1e-6 if differing == "gradients" else 0)
    assert (went_down(p, g) == went_down(p, g)).all()
    assert (went_down(p, g) == went_down(other_p, other_g)).mean() == pytest.approx(0.5, abs=0.02)
