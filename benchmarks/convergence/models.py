"""The models of the study, and the kinds of storage that they are trained with."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch import nn

import fastoptim as fo
import fastoptim.torch
from examples import digits

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
TEXT = " ".join(" ".join(topics.values()).split())  # Python's built-in help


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


class Transformer(nn.Module):
    """Predicts each next byte."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        h = self.tokens(x) + self.places.weight
        for block in self.blocks:
            h = block(h, mask, is_causal=True)
        return self.head(h)


def windows(codes: Any, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Every stretch of that length, for training and from the last tenth, which is held out."""
    train, held_out = torch.as_tensor(codes).tensor_split([len(codes) * 9 // 10])
    return train.unfold(0, length, 1), held_out.unfold(0, length, 1)


def adamw(model: nn.Module, storage: Storage, seed: int) -> torch.optim.Optimizer:
    if storage.bitsandbytes:
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(model.parameters())
    return fastoptim.torch.AdamW(model.parameters(), state_dtype=storage.state_dtype, seed=seed)


class Budget(NamedTuple):
    steps: int
    batch: int
    peak_lr: float
    tested: int  # the windows, evenly spaced, that each final loss is taken over


def fit(
    loss: Callable[[torch.Tensor], torch.Tensor],
    opt: torch.optim.Optimizer,
    data: tuple[torch.Tensor, torch.Tensor],
    storage: Storage,
    budget: Budget,
) -> Losses:
    """The rate warms up for a tenth of the steps, and then follows a cosine."""
    warm = budget.steps // 10
    rate = fo.schedules.warmup(fo.schedules.cosine(budget.peak_lr, budget.steps - warm), warm)
    (group,) = opt.param_groups
    for k, batch in enumerate(torch.randint(len(data[0]), (budget.steps, budget.batch))):
        group["lr"] = rate(k)
        opt.zero_grad()
        loss(data[0][batch]).backward()
        opt.step()
        for p in group["params"] if storage.nearest_weights else ():
            p.detach().copy_(p.detach().bfloat16())
    with torch.no_grad():
        training, held_out = (loss(d[:: len(d) // budget.tested]).item() for d in data)
    return {"training": training, "held-out": held_out}


def train_transformer(storage: Storage, seed: int) -> Losses:
    torch.manual_seed(seed)
    symbols, codes = np.unique(np.frombuffer(TEXT.encode(), np.uint8), return_inverse=True)
    model = Transformer(len(symbols)).to(
        torch.bfloat16 if storage.narrow_weights else torch.float32
    )

    def loss(batch: torch.Tensor) -> torch.Tensor:
        weights = {name: p.float() for name, p in model.named_parameters()}
        logits = torch.func.functional_call(model, weights, batch[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    data, budget = windows(codes, CONTEXT + 1), Budget(2000, 8, 3e-3, 1000)
    return fit(loss, adamw(model, storage, seed), data, storage, budget)


def train_embeddings(storage: Storage, seed: int) -> Losses:
    """Skip-gram with negative sampling. Most words are rare, so most rows are seldom updated."""
    torch.manual_seed(seed)
    words, codes = np.unique(TEXT.lower().split(), return_inverse=True)
    tables = nn.ModuleList(nn.Embedding(len(words), WIDTH, sparse=True) for _ in range(2))
    for table in tables:
        nn.init.normal_(table.weight, std=0.1)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        """The first word of a window tells the next four from those of another window."""
        others = torch.cat([batch[:, 1:], batch[:, 1:].roll(len(batch) // 2, 0)], dim=1)
        scores = (tables[0](batch[:, :1]) * tables[1](others)).sum(-1)
        return nn.functional.softplus(torch.cat([-scores[:, :4], scores[:, 4:]])).mean()

    opt = fastoptim.torch.SparseAdam(
        tables.parameters(), state_dtype=storage.state_dtype, seed=seed
    )
    return fit(loss, opt, windows(codes, 5), storage, Budget(2000, 64, 1e-2, 5000))


def train_distilgpt2(storage: Storage, seed: int) -> Losses:
    """Every weight is tuned. Dropout is off."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    codes = AutoTokenizer.from_pretrained(name)(TEXT, verbose=False)["input_ids"]
    torch.manual_seed(seed)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        return model(batch, labels=batch).loss

    data, budget = windows(codes, CONTEXT), Budget(24, 1, 1e-4, 16)
    return fit(loss, adamw(model, storage, seed), data, storage, budget)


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
