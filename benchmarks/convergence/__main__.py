"""Trains each model with each kind of storage, and prints the final losses.

Only the storage differs between runs: forward and backward passes are always float32, and a seed
fixes the first weights, the batches and the rounding. docs/internals/numerics.md has the figures.
It needs torch, transformers, bitsandbytes and scikit-learn.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from benchmarks.convergence.models import MODELS, STORAGES, Losses

SEEDS = range(3)
SPLITS = ("training", "held-out")


def summary(runs: list[Losses], baseline: list[Losses]) -> list[str]:
    """Each loss's mean and range, and how the runs compare with those of float32."""
    cells, within, gaps = [], True, []
    for split in SPLITS:
        ours, full = ([losses[split] for losses in each] for each in (runs, baseline))
        mean = statistics.mean(ours)
        cells.append(f"{mean:.4g} ({min(ours):.4g} to {max(ours):.4g})")
        within &= min(full) <= mean <= max(full)
        gaps += [abs(a / b - 1) for a, b in zip(ours, full, strict=True)]
    comparison = ["yes" if within else "no", f"{max(gaps):.2%}"]
    return cells + (["", ""] if runs == baseline else comparison)


def report(results: dict[str, Losses]) -> None:
    print("| model | storage | training loss | held-out loss | within | gap |")
    print("|---|---|---|---|---|---|")
    for model, storage in itertools.product(MODELS, STORAGES):
        runs, baseline = (
            [results[key] for seed in SEEDS if (key := f"{model}/{s}/{seed}") in results]
            for s in (storage, "float32")
        )
        if len(runs) == len(baseline) == len(SEEDS):
            print("|", " | ".join([model, storage, *summary(runs, baseline)]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=list(STORAGES))
    parser.add_argument("--results", type=Path, help="a JSON file of runs, which are not repeated")
    args = parser.parse_args()

    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    runs = [
        (model, storage, seed)
        for model, storage, seed in itertools.product(args.models, args.storages, SEEDS)
        if storage in MODELS[model].storages and f"{model}/{storage}/{seed}" not in results
    ]
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for model, storage, seed in tqdm(runs, unit="run"):
            results[f"{model}/{storage}/{seed}"] = MODELS[model].train(STORAGES[storage], seed)
            if args.results:
                args.results.write_text(json.dumps(results, indent=1))
    report(results)


if __name__ == "__main__":
    main()
