"""Factors the digits into non-negative parts, then fits new images: `factorization.py [FIGURE]`.

The run changes half way: the parts are frozen, and the table of strengths grows.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import fastoptim as fo

PARTS, KNOWN, STEPS = 16, 1500, 600

images = (load_digits().data / 16).astype(np.float32)
rng = np.random.default_rng(0)
errors, moves = [], {"parts": [], "strengths": []}


def initial(*shape):
    return rng.uniform(0, 0.3, shape).astype(np.float32)


def fit(opt, steps):
    """Descends on the squared error of as many images as have strengths."""
    parts, strengths = opt.params["parts"], opt.params["strengths"]
    data = images[: len(strengths)]
    for _ in range(steps):
        residual = strengths @ parts - data
        errors.append(np.linalg.norm(residual) / np.linalg.norm(data))
        grads = {"parts": fo.Outer(strengths, residual), "strengths": residual @ parts.T}
        for name, norms in opt.step(grads, report=True).items():
            moves[name].append(norms.update / norms.weight)


params = {"parts": initial(PARTS, 64), "strengths": initial(KNOWN, PARTS)}
opt = fo.Adam(params, lr=0.02, betas=(0.9, 0.99), bounds=(0, None))
fit(opt, STEPS)
learned = params["parts"].copy()

opt.groups = [fo.Group("parts", frozen=True)]
grown = np.concatenate([params["strengths"], initial(len(images) - KNOWN, PARTS)])
opt.params = params | {"strengths": grown}
fit(opt, STEPS // 3)

figure = Figure(figsize=(10, 3.4), layout="constrained")
tiles, error, sizes = figure.subplots(1, 3)
scaled = (learned / learned.max(1, keepdims=True)).reshape(4, 4, 8, 8)
framed = np.pad(scaled, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
tiles.imshow(framed.transpose(0, 2, 1, 3).reshape(36, 36), cmap="Blues")
tiles.set(title="the parts")
tiles.axis("off")
error.plot(errors)
error.set(title="relative error", xlabel="step", ylim=(0, None))
for name, values in moves.items():
    sizes.semilogy(values, label=name)
sizes.set(title="update norm / weight norm", xlabel="step")
sizes.legend(loc="lower left")
for axes in (error, sizes):
    axes.axvline(STEPS, color="0.6", linestyle=":")
error.text(STEPS, 0.7, "freeze and grow ", horizontalalignment="right")
figure.savefig(output := sys.argv[1] if len(sys.argv) > 1 else "factorization.png", dpi=85)
print(f"relative error {errors[-1]:.3f}; wrote", output)
