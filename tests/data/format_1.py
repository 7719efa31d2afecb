"""The runs behind format_1/*.npz. Run under fastoptim 0.1.0, this script writes them."""

from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
from saved_runs import SAVED_AT, STEPS, outcome

import fastoptim as fo
from fastoptim.schedules import cosine, linear, warmup

FOLDER = Path(__file__).with_suffix("")
Layer = namedtuple("Layer", "w b")


def pair(dtype=np.float32):
    return [np.linspace(-1, 1, 12, dtype=dtype).reshape(4, 3), np.ones(3, dtype)]


def scaled_schedule():
    params = pair()
    return params, fo.AdamW(params, warmup(cosine(0.1, 20), 8), groups=[fo.Group("1", lr=0.02)])


def replaced_schedule():
    params = pair(np.float64)
    return params, fo.SGD(params, linear(0.1, 0, 2), momentum=0.9)


def group_rate():
    params = pair()
    return params, fo.NAdam(params, 0.1, groups=[fo.Group("1", lr=0.02)])


def namedtuples():
    params = pair()
    return params, fo.Adam({"layer": Layer(*params)}, cosine(0.1, 20))


def rows_with_average():
    params = pair()
    return params, fo.Adagrad(params, 0.1, ema=0.8)


def bfloat16():
    params = [np.ones(1000, ml_dtypes.bfloat16)]
    return params, fo.Adam(params, 0.01, state_dtype="bfloat16")


# Each run, with the number that it assigns to `opt.lr` after three steps.
RUNS = {
    scaled_schedule: 0.01,
    replaced_schedule: 0.03,
    group_rate: 0.03,
    namedtuples: None,
    rows_with_average: None,
    bfloat16: None,
}


def train(run, params, opt, until):
    for k in range(opt.step_count, until):
        grads = [np.full(p.shape, 1 + np.sin(k)) + p.astype(float) for p in params]
        if run is rows_with_average:
            grads[0] = fo.Rows([k % 3], grads[0][:1])
        opt.step({"layer": Layer(*grads)} if run is namedtuples else grads)


if __name__ == "__main__":
    assert fo.__version__ == "0.1.0"
    outcomes = {}
    for run, lr in RUNS.items():
        params, opt = run()
        train(run, params, opt, 3)
        if lr:
            opt.lr = lr
        train(run, params, opt, SAVED_AT)
        opt.save(FOLDER / f"{run.__name__}.npz")
        train(run, params, opt, STEPS)
        outcomes[run.__name__] = outcome(params, opt)
    np.savez(FOLDER / "outcomes.npz", **outcomes)
