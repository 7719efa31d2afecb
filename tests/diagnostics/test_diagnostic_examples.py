"""Runs the examples that draw, and checks what their figures say."""

import runpy
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from observing import ROOT
from sklearn.decomposition import NMF

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        results = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert imread(arguments[0] if arguments else f"{name}.png").std() > 0
        return results

    return run


def test_paths(run):
    found = run("paths")
    ravine, saddle = found["ravine_paths"], found["saddle_paths"]
    assert found["condition"] == pytest.approx(50)
    assert (ravine["SGD"][1:, 1] * ravine["SGD"][:-1, 1] < 0).all()
    losses = {name: found["ravine"](*points[-1]) for name, points in ravine.items()}
    assert losses.pop("SGD") > 10 * max(losses.values())
    assert_allclose(ravine["Newton"][1], 0, atol=1e-6)
    assert found["kind"] == "saddle"
    assert_allclose(saddle["Newton"][-1], 0, atol=1e-9)
    assert_allclose(saddle["Adam"][-1], (2, 0), atol=0.05)
    assert saddle["SGD"][-1, 0] < 0.5


def test_loss_curves(run):
    found = run("loss_curves")
    full, mini, single = (losses for losses, _ in found["by_batch"].values())
    assert full[5] > mini[5] > single[5]
    for losses, restored in found["by_optimizer"].values():
        assert restored == losses.min() < 0.2
        assert len(losses) - 1 == min(losses.argmin() + found["PATIENCE"], found["EPOCHS"])
    assert len(single) < found["EPOCHS"]


def test_averages(run):
    found = run("averages", "nile.png")
    flow, corrected = found["flow"], found["corrected"]
    for beta, average in corrected.items():
        assert_allclose(average, pd.Series(flow).ewm(alpha=1 - beta).mean())
        assert_allclose(found["uncorrected"][beta] / average, 1 - beta ** np.arange(1, 101))
    wiggles = [np.diff(corrected[beta]).std() for beta in (0.5, 0.9, 0.98)]
    assert wiggles == sorted(wiggles, reverse=True)


def test_diagnosis(run):
    found = run("diagnosis")
    losses, rates, overshoots = (
        found["losses"],
        np.array(found["stable_rates"]),
        found["overshoots"],
    )
    changes = np.diff(losses)
    assert_allclose(changes[:10], (found["costs"] - found["gains"])[:10], rtol=0.2)
    assert overshoots[0] == np.flatnonzero(changes > 0)[0]
    assert changes.argmax() in overshoots
    assert 0 < np.flatnonzero(rates < found["LR"])[0] * found["EVERY"] < overshoots[0]
    assert (np.diff(found["line"]) < 0).all()
    assert_allclose(found["line"][[0, -1]], (losses[0], losses[-1]))


def test_factorization(run):
    found = run("factorization")
    images, known, params = found["images"], found["KNOWN"], found["opt"].params
    assert min(p.min() for p in params.values()) == 0
    np.testing.assert_array_equal(params["parts"], found["learned"])
    peer = NMF(found["PARTS"], max_iter=1000, tol=1e-3, random_state=0).fit(images[:known])
    best = np.linalg.norm(peer.transform(images) @ peer.components_ - images)
    assert np.linalg.norm(params["strengths"] @ params["parts"] - images) < 1.03 * best


def test_sparse_linear():
    example = runpy.run_path(str(EXAMPLES / "sparse_linear.py"))
    X, y = example["clicks"](30_000)
    models = [example["train"](X[:20_000], y[:20_000], lr=0.2, l1=l1) for l1 in (0, 2)]
    plain, penalized = (example["log_loss"](X[20_000:], y[20_000:], *model) for model in models)
    assert penalized < plain < 0.95 * np.log(2)
    assert 0 < np.count_nonzero(models[1][0]) < 0.1 * np.count_nonzero(models[0][0])


def test_deblurring(run):
    found = run("deblurring")
    errors = [np.linalg.norm(image - found["stars"]) for image in found["images"].values()]
    assert errors[2] < 0.3 * min(errors[:2])
    ours, *adams = map(min, found["curves"].values())
    assert ours < min(adams)
