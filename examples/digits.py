"""Trains an MLP of a million weights on digits: with NumPy, with fastoptim, and with `Outer`."""

import time
from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import fastoptim as fo

WIDTHS, BATCH, EPOCHS, LR = (64, 1024, 1024, 10), 32, 12, 3e-4

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    (images / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=0
)


def initial_layers(rng):
    return [
        {
            "W": rng.normal(0, np.sqrt(2 / fan_in), (fan_in, fan_out)).astype(np.float32),
            "b": np.zeros(fan_out, np.float32),
        }
        for fan_in, fan_out in pairwise(WIDTHS)
    ]


def forward(layers, x):
    """Each layer's input, then the logits."""
    values = [x]
    for layer in layers:
        z = values[-1] @ layer["W"] + layer["b"]
        values.append(z if layer is layers[-1] else np.maximum(z, 0))
    return values


def backward(layers, x, y):
    """Each layer's input, and the gradient at its output."""
    *inputs, logits = forward(layers, x)
    _, delta = fo.training.softmax_cross_entropy(logits, y)
    factors = []
    for layer, h in zip(layers[::-1], inputs[::-1], strict=True):
        factors.insert(0, (h, delta))
        if layer is not layers[0]:
            delta = (delta @ layer["W"].T) * (h > 0)
    return factors


def stored(h, delta):
    return h.T @ delta


def gradients(layers, x, y):
    return [{"W": stored(h, delta), "b": delta.sum(0)} for h, delta in backward(layers, x, y)]


class ReferenceAdam:
    def __init__(self, layers, lr):
        self.weights = [p for layer in layers for p in layer.values()]
        self.state = [(np.zeros_like(p), np.zeros_like(p)) for p in self.weights]
        self.lr, self.t = lr, 0

    def step(self, grads):
        self.t += 1
        flat = [g for layer in grads for g in layer.values()]
        for p, g, (m, v) in zip(self.weights, flat, self.state, strict=True):
            fo.reference.adam(p, g, m, v, step=self.t, lr=self.lr)


def train(name, optimizer, product):
    """Returns the held-out accuracy, the seconds in products and steps, and the seconds in all."""
    rng = np.random.default_rng(0)
    layers = initial_layers(rng)
    opt = optimizer(layers, lr=LR)
    stepping, start = 0.0, time.perf_counter()
    for _ in tqdm(range(EPOCHS), desc=f"{name:16}", unit="epoch"):
        for x, y in fo.training.minibatches(x_train, y_train, batch_size=BATCH, rng=rng):
            factors = backward(layers, x, y)
            before = time.perf_counter()
            opt.step([{"W": product(h, delta), "b": delta.sum(0)} for h, delta in factors])
            stepping += time.perf_counter() - before
    total = time.perf_counter() - start
    return np.mean(forward(layers, x_test)[-1].argmax(1) == y_test), stepping, total


if __name__ == "__main__":
    contenders = {
        "NumPy reference": (ReferenceAdam, stored),
        "fastoptim": (fo.Adam, stored),
        "fastoptim, Outer": (fo.Adam, fo.Outer),  # The step forms the product, and never stores it.
    }
    results = {name: train(name, *contender) for name, contender in contenders.items()}
    print(f"\n{'':16} held-out accuracy  product and step   in all")
    for name, (accuracy, stepping, total) in results.items():
        print(f"{name:16} {accuracy:17.1%} {stepping:15.2f} s {total:6.2f} s")
    print("\ninstruction set: {isa}, threads: {threads}".format(**fo.info()))
