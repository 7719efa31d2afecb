"""Draws why full-batch descent on digits stops falling smoothly: `diagnosis.py [FIGURE]`."""

import copy
import sys

import numpy as np
from digits import forward, gradients, x_train, y_train
from matplotlib.figure import Figure

import fastoptim as fo

LR, STEPS, EVERY = 0.7, 75, 3
x, y = x_train[:300].astype(np.float64), y_train[:300]


def loss(layers):
    return fo.training.softmax_cross_entropy(forward(layers, x)[-1], y)[0]


def gradient(layers):
    return gradients(layers, x, y)


rng = np.random.default_rng(0)
layers = [
    {"W": rng.normal(0, 0.05, shape), "b": np.zeros(shape[1])} for shape in ((64, 32), (32, 10))
]
first, opt = copy.deepcopy(layers), fo.SGD(layers, lr=LR)
losses, terms, stable_rates = [], [], []
for step in range(STEPS):
    losses.append(loss(layers))
    terms.append(fo.curvature.step_terms(gradient, layers, LR))
    if step % EVERY == 0:
        stable_rates.append(2 / fo.curvature.extreme_eigenvalues(gradient, layers)[1])
    opt.step(gradient(layers))
losses.append(loss(layers))
gains, costs = np.transpose(terms)
overshoots = np.flatnonzero(costs > gains)
line = fo.curvature.loss_along(loss, first, layers)

figure = Figure(figsize=(10, 6.5), layout="constrained")
(loss_axes, term_axes), (rate_axes, line_axes) = figure.subplots(2, 2)
loss_axes.plot(losses)
loss_axes.plot(
    overshoots + 1, np.take(losses, overshoots + 1), "C3.", label="after a step with cost > gain"
)
loss_axes.set(title="The loss falls, then jumps", xlabel="step", ylabel="training loss")
term_axes.semilogy(gains, label="gain from the slope, lr g'g")
term_axes.semilogy(np.where(costs > 0, costs, np.nan), "C3", label="cost of curvature, lr²/2 g'Hg")
term_axes.set(title="It jumps or stalls where the cost passes the gain", xlabel="step")
rate_axes.plot(range(0, STEPS, EVERY), stable_rates, ".-", label="2 / highest eigenvalue")
rate_axes.axhline(LR, color="C3", linestyle="--", label=f"the rate in use, {LR}")
rate_axes.set(title="The largest stable rate sinks below ours", xlabel="step", ylim=(0, 2))
line_axes.plot(np.linspace(0, 1, len(line)), line)
line_axes.set(title="No barrier lies on the straight line", ylabel="training loss")
line_axes.set_xticks([0, 0.5, 1], ["first weights", "halfway", "last weights"])
for axes in (loss_axes, term_axes, rate_axes):
    axes.legend()
figure.savefig(output := sys.argv[1] if len(sys.argv) > 1 else "diagnosis.png", dpi=85)
print("wrote", output)
