"""The runs behind format_2/. Run under fastoptim 0.2.0, this script writes its files."""

import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from saved_runs import SAVED_AT, STEPS, gradient, outcome, weights

import fastoptim as fo
from fastoptim.schedules import cosine, warmup

FOLDER = Path(__file__).with_suffix("")
SHAPES = {"table": (6, 12), "bias": (5,)}


class Run(NamedTuple):
    rule: str
    options: dict
    dtype: type = np.float32
    rows: bool = False  # The table's gradient is `Rows`.
    micro_batches: int = 0  # Accumulated after each step, so they are pending when it is saved.
    frozen: range = range(0)  # The steps in which the table is frozen.
    idle: range = range(0)  # The steps in which the bias has no gradient.

    def groups(self, k):
        return [fo.Group("bias", lr_scale=0.5), fo.Group("table", frozen=k in self.frozen)]

    def build(self, k):
        """New weights, and an optimizer with the settings of step k."""
        params = {name: weights(shape).astype(self.dtype) for name, shape in SHAPES.items()}
        opt = getattr(fo, self.rule)(params, **{"lr": 0.1} | self.options, groups=self.groups(k))
        return list(params.values()), opt

    def gradients(self, opt, k, batch):
        grads = {name: gradient(p, k + batch) for name, p in opt.params.items()}
        if self.rows:
            ids = [(k + batch) % 4, (k + batch + 1) % 4] if k else [4]  # Row 5 never has one.
            grads["table"] = fo.Rows(ids, grads["table"][ids])
        return grads | ({"bias": None} if k in self.idle else {})

    def train(self, opt, until):
        for k in range(opt.step_count, until):
            opt.step(self.gradients(opt, k, 0))
            if (k in self.frozen) != (k + 1 in self.frozen):
                opt.groups = self.groups(k + 1)
            for batch in range(1, self.micro_batches + 1):
                opt.accumulate(self.gradients(opt, k + 1, batch))


SCHEDULE_FREE = {"warmup_steps": 3, "weight_decay": 0.1}
RUNS = {
    "schedule_free": Run("ScheduleFreeAdamW", SCHEDULE_FREE),
    "schedule_free_bfloat16": Run("ScheduleFreeAdamW", SCHEDULE_FREE, bfloat16),
    "schedule_free_not_started": Run("ScheduleFreeAdamW", SCHEDULE_FREE, idle=range(8)),
    "int8": Run("AdamW", {"state_dtype": "int8", "seed": 7}),
    "int8_rows": Run("Adam", {"state_dtype": "int8"}, rows=True),
    "bfloat16": Run("Adam", {"state_dtype": "bfloat16", "ema": 0.8}, bfloat16),
    "adafactor": Run("Adafactor", {"weight_decay": 0.1}),
    "nadam": Run("NAdam", {"lr": warmup(cosine(0.2, 20), 3), "clip_norm": 2}),
    "muon": Run("Muon", {}),
    "frozen_from_the_start": Run("AdamW", {}, frozen=range(9)),
    "frozen_after_training": Run("AdamW", {}, frozen=range(3, 9)),
    "frozen_from_the_start_with_average": Run("AdamW", {"ema": 0.8}, frozen=range(9)),
    "frozen_after_training_with_average": Run("AdamW", {"ema": 0.8}, frozen=range(3, 9)),
    "idle_with_average": Run("Momentum", {"ema": 0.8}, idle=range(3, 9)),
    "micro_batches": Run("Adam", {}, micro_batches=2),
    "micro_batches_of_rows": Run("Adam", {}, rows=True, micro_batches=2),
    "rows_with_average": Run("Adagrad", {"ema": 0.8, "rowwise": True}, rows=True),
}


class SnapshotWriter(pickle.Pickler):
    """Stores an array as plain data, because NumPy 1.26.0 cannot open NumPy 2's pickles."""

    def persistent_id(self, value):
        is_array = isinstance(value, np.ndarray)
        return (value.shape, value.dtype.str, value.tobytes()) if is_array else None


class SnapshotReader(pickle.Unpickler):
    def persistent_load(self, array):
        shape, dtype, data = array
        return np.frombuffer(data, dtype).reshape(shape).copy()


if __name__ == "__main__":
    assert fo.__version__ == "0.2.0"
    FOLDER.mkdir()
    snapshots, outcomes = {}, {}
    for name, run in RUNS.items():
        for until in (SAVED_AT, STEPS):
            params, opt = run.build(0)
            run.train(opt, until)
            if until == SAVED_AT:
                opt.save(FOLDER / f"{name}.npz")
                snapshots[name] = (
                    opt.state_dict(),
                    [p.view(f"u{p.itemsize}").copy() for p in params],
                )
            outcomes[f"{name} {until}"] = outcome(params, opt)
    np.savez_compressed(FOLDER / "outcomes.npz", **outcomes)
    with (FOLDER / "state_dicts.pickle").open("wb") as file:
        SnapshotWriter(file, protocol=4).dump(snapshots)
