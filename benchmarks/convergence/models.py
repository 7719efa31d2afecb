"""The models of the study, and the kinds of storage that they are trained with."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16

import fastoptim as fo
import fastoptim.torch
from benchmarks.workloads import torch_tasks
from examples import digits


class Storage(NamedTuple):
    state_dtype: Literal["bfloat16", "int8"] | None = None
    narrow_weights: bool = False  # and gradients
    nearest_weights: bool = False  # a control, which shows what the study can detect
    bitsandbytes: bool = False


STORAGES = {
    "float32": Storage(),
    "int8 state": Storage("int8"),
    "bitsandbytes": Storage(bitsandbytes=True),
    "bfloat16 state": Storage("bfloat16"),
    "all bfloat16": Storage("bfloat16", narrow_weights=True),
    "control": Storage(nearest_weights=True),
}

Losses = dict[str, float]
Layers = list[dict[str, Any]]


def cast(layers: Layers, dtype: Any) -> Layers:
    return [{name: a.astype(dtype, copy=False) for name, a in layer.items()} for layer in layers]


def train_digits(storage: Storage, seed: int) -> Losses:
    """The network and the settings of the demo."""
    rng = np.random.default_rng(seed)
    dtype = bfloat16 if storage.narrow_weights else np.float32
    layers = cast(digits.initial_layers(rng), dtype)
    opt = fo.Adam(layers, lr=digits.LR, state_dtype=storage.state_dtype, seed=seed)
    train, held_out = (digits.x_train, digits.y_train), (digits.x_test, digits.y_test)
    for _ in range(digits.EPOCHS):
        for x, y in fo.training.minibatches(*train, batch_size=digits.BATCH, rng=rng):
            opt.step(cast(digits.gradients(cast(layers, np.float32), x, y), dtype))
            if storage.nearest_weights:
                layers[:] = cast(cast(layers, bfloat16), np.float32)

    def loss(x: Any, y: Any) -> float:
        logits = digits.forward(cast(layers, np.float32), x)[-1]
        return float(fo.training.softmax_cross_entropy(logits, y)[0])

    return {"training": loss(*train), "held-out": loss(*held_out)}


class Budget(NamedTuple):
    steps: int
    batch: int
    peak_lr: float
    tested: int  # the windows that each final loss is taken over


def fit(task: torch_tasks.Task, rule: str, storage: Storage, seed: int, budget: Budget) -> Losses:
    params = list(task.model.parameters())
    if storage.bitsandbytes:
        from bitsandbytes.optim import AdamW8bit

        opt = AdamW8bit(params)
    else:
        opt = getattr(fastoptim.torch, rule)(params, state_dtype=storage.state_dtype, seed=seed)

    def round_weights(*_: object) -> None:
        for p in params:
            p.detach().copy_(p.detach().bfloat16())

    if storage.nearest_weights:
        opt.register_step_post_hook(round_weights)
    task.train(opt, budget.steps, budget.batch, budget.peak_lr)
    training, held_out = (task.loss_on(x, budget.tested) for x in (task.samples, task.held_out))
    return {"training": training, "held-out": held_out}


def train_transformer(storage: Storage, seed: int) -> Losses:
    torch.manual_seed(seed)
    task = torch_tasks.transformer(torch.bfloat16 if storage.narrow_weights else torch.float32)
    return fit(task, "AdamW", storage, seed, Budget(2000, 8, 3e-3, 1000))


def train_embeddings(storage: Storage, seed: int) -> Losses:
    torch.manual_seed(seed)
    return fit(torch_tasks.embeddings(), "SparseAdam", storage, seed, Budget(2000, 64, 1e-2, 5000))


def train_distilgpt2(storage: Storage, seed: int) -> Losses:
    task = torch_tasks.distilgpt2()
    torch.manual_seed(seed)
    return fit(task, "AdamW", storage, seed, Budget(24, 1, 1e-4, 16))


class Model(NamedTuple):
    train: Callable[[Storage, int], Losses]
    storages: tuple[str, ...]


# bitsandbytes takes neither NumPy arrays nor sparse gradients.
MODELS = {
    "embeddings": Model(train_embeddings, ("float32", "int8 state", "bfloat16 state", "control")),
    "transformer": Model(train_transformer, tuple(STORAGES)),
    "distilgpt2": Model(train_distilgpt2, ("float32", "int8 state", "bitsandbytes")),
    "digits": Model(train_digits, tuple(name for name in STORAGES if name != "bitsandbytes")),
}
