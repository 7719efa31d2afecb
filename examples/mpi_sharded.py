"""Trains on digits in several processes with mpi4py. Each keeps a shard of Adam's state.

    pip install mpi4py mpich scikit-learn
    mpiexec -n 2 python -m mpi4py examples/mpi_sharded.py

A step reduce-scatters the gradients, updates this rank's shard, and all-gathers the weights. It
clips by the norm of the whole model.
"""

import argparse
import math
from functools import partial

import numpy as np
from sklearn.datasets import load_digits

import fastoptim as fo

SHAPES = {"W1": (64, 127), "b1": (127,), "W2": (127, 10), "b2": (10,)}
SIZE = sum(map(math.prod, SHAPES.values()))
BATCH, STEPS, LR, CLIP_NORM, HELD_OUT = 64, 200, 3e-3, 0.5, 300

digits = load_digits()
images, labels = (digits.data / 16).astype(np.float32), digits.target


def layers_of(flat):
    """Views into one flat array, so that a single message carries every layer."""
    pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in SHAPES.values()])[:-1])
    return {name: x.reshape(shape) for (name, shape), x in zip(SHAPES.items(), pieces, strict=True)}


def initial_weights():
    return np.random.default_rng(0).normal(0, 0.1, SIZE).astype(np.float32)


def batches():
    return np.random.default_rng(1).integers(HELD_OUT, len(images), (STEPS, BATCH))


def forward(w, x):
    hidden = np.tanh(x @ w["W1"] + w["b1"])
    return hidden, hidden @ w["W2"] + w["b2"]


def summed_gradient(weights, rows):
    """The flat gradient of the loss, summed over these rows of the data."""
    gradient = np.empty_like(weights)
    w, g, x = layers_of(weights), layers_of(gradient), images[rows]
    hidden, logits = forward(w, x)
    delta = fo.training.softmax_cross_entropy(logits, labels[rows])[1] * len(rows)
    g["W2"][:], g["b2"][:] = hidden.T @ delta, delta.sum(0)
    delta = (delta @ w["W2"].T) * (1 - hidden**2)
    g["W1"][:], g["b1"][:] = x.T @ delta, delta.sum(0)
    return gradient


def train():
    """Returns this process's rank, and the weights, which are the same in every process."""
    from mpi4py import MPI  # importing it starts MPI

    world = MPI.COMM_WORLD
    weights = initial_weights()
    shards = np.array_split(weights, world.size)  # views
    counts, shard = [len(s) for s in shards], shards[world.rank]
    sum_over_ranks = partial(world.Allreduce, MPI.IN_PLACE)
    opt = fo.Adam(shard, lr=LR, clip_norm=CLIP_NORM, all_reduce=sum_over_ranks)
    shard_gradient = np.empty_like(shard)
    for rows in batches():
        gradient = summed_gradient(weights, rows[world.rank :: world.size])
        world.Reduce_scatter(gradient, shard_gradient, counts, MPI.SUM)
        opt.step(shard_gradient, grad_scale=1 / BATCH)
        world.Allgatherv(MPI.IN_PLACE, [weights, counts])
    return world.rank, weights


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", metavar="PREFIX", help="write the weights to PREFIX<rank>.npy")
    prefix = parser.parse_args().save
    rank, weights = train()
    if prefix:
        np.save(f"{prefix}{rank}.npy", weights)
    if rank == 0:
        guesses = forward(layers_of(weights), images[:HELD_OUT])[1].argmax(1)
        print(f"held-out accuracy {np.mean(guesses == labels[:HELD_OUT]):.1%}")
