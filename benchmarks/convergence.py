"""Does training with bfloat16 storage reach the loss of float32? Needs torch and scikit-learn.

    python -m benchmarks.convergence

Only the storage differs between runs: forward and backward passes are always float32, and a seed
fixes the first weights, the batches and the rounding. docs/bfloat16.md has the figures.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits
from torch import nn
from tqdm import tqdm

import fastoptim as fo
import fastoptim.torch
from examples import digits

SEEDS = range(5)
CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
STEPS, BATCH, PEAK_LR = 400, 16, 3e-3


class Storage(NamedTuple):
    state_dtype: Literal["bfloat16"] | None = None
    narrow_weights: bool = False  # and gradients
    nearest_weights: bool = False  # a control, which shows what the study can detect


STORAGES = {
    "float32": Storage(),
    "state": Storage("bfloat16"),
    "all": Storage("bfloat16", narrow_weights=True),
    "nearest": Storage(nearest_weights=True),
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


def text_windows() -> tuple[torch.Tensor, torch.Tensor, int]:
    """Python's built-in help topics, with the last tenth held out, and the vocabulary's size."""
    text = " ".join(" ".join(topics.values()).split()).encode()
    symbols, codes = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    train, held_out = torch.from_numpy(codes).tensor_split([len(codes) * 9 // 10])
    return train.unfold(0, CONTEXT + 1, 1), held_out.unfold(0, CONTEXT + 1, 1), len(symbols)


def train_transformer(storage: Storage, seed: int) -> Losses:
    torch.manual_seed(seed)
    train, held_out, vocabulary = text_windows()
    model = Transformer(vocabulary).to(torch.bfloat16 if storage.narrow_weights else torch.float32)
    opt = fastoptim.torch.AdamW(model.parameters(), state_dtype=storage.state_dtype, seed=seed)
    rate = fo.schedules.warmup(fo.schedules.cosine(PEAK_LR, STEPS - 50), 50)

    def loss(windows: torch.Tensor) -> torch.Tensor:
        weights = {name: p.float() for name, p in model.named_parameters()}
        logits = torch.func.functional_call(model, weights, windows[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    for k in range(STEPS):
        opt.param_groups[0]["lr"] = rate(k)
        opt.zero_grad()
        loss(train[torch.randint(len(train), (BATCH,))]).backward()
        opt.step()
        for p in model.parameters() if storage.nearest_weights else ():
            p.detach().copy_(p.detach().bfloat16())

    with torch.no_grad():
        samples = {"training": train[:: 9 * CONTEXT], "held-out": held_out[::CONTEXT]}
        return {name: loss(windows).item() for name, windows in samples.items()}


MODELS: dict[str, Callable[[Storage, int], Losses]] = {
    "digits": train_digits,
    "transformer": train_transformer,
}


def table_row(runs: list[float], baseline: list[float]) -> list[str]:
    mean = statistics.mean(runs)
    gap = max((run / base - 1 for run, base in zip(runs, baseline, strict=True)), key=abs)
    within = "yes" if min(baseline) <= mean <= max(baseline) else "no"
    return [f"{mean:.4g}", f"{min(runs):.4g} to {max(runs):.4g}", within, f"{gap:+.2%}"]


def report(results: dict[str, Losses]) -> None:
    print("| model | loss | storage | mean | range | mean in float32's range | largest gap |")
    print("|---|---|---|---|---|---|---|")
    for model, split, storage in itertools.product(MODELS, ("training", "held-out"), STORAGES):
        runs, baseline = (
            [results[key][split] for seed in SEEDS if (key := f"{model}/{s}/{seed}") in results]
            for s in (storage, "float32")
        )
        if len(runs) == len(baseline) == len(SEEDS):
            print("|", " | ".join([model, split, storage, *table_row(runs, baseline)]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=list(STORAGES))
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--results", type=Path, help="a JSON file that gathers the runs of calls")
    args = parser.parse_args()

    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    runs = list(itertools.product(args.models, args.storages, args.seeds))
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for model, storage, seed in tqdm(runs, unit="run"):
            results[f"{model}/{storage}/{seed}"] = MODELS[model](STORAGES[storage], seed)
            if args.results:
                args.results.write_text(json.dumps(results, indent=1))
    report(results)


if __name__ == "__main__":
    main()
