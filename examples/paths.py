"""Draws the optimizers' paths through a ravine and off a saddle: `paths.py [FIGURE]`."""

import sys
from functools import partial

import numpy as np
from matplotlib.figure import Figure

import fastoptim as fo


def ravine(x, y):
    return (x**2 + 50 * y**2) / 2


def ravine_gradient(p):
    return p * [1, 50]


def saddle(x, y):
    """Nearly flat in x around the saddle at the origin, with minima at x = -2 and 2."""
    return (x**2 - 4) ** 2 / 200 + y**2 / 2


def saddle_gradient(p):
    return np.array([(p[0] ** 3 - 4 * p[0]) / 50, p[1]])


def path(optimizer, gradient, start, steps):
    """The points that an optimizer visits. None stands for Newton's method."""
    p = np.array(start)
    opt, points = optimizer and optimizer(p), [p.copy()]
    for _ in range(steps):
        if opt:
            opt.step(gradient(p))
        else:
            p += fo.curvature.newton_step(gradient, p)
        points.append(p.copy())
    return np.array(points)


def draw(axes, title, loss, paths, xs, ys):
    heights = loss(*np.meshgrid(xs, ys))
    levels = heights.min() + np.ptp(heights) * np.linspace(0.03, 1, 14) ** 2.5
    axes.contour(xs, ys, heights, levels, colors="0.85", linewidths=0.8, linestyles="solid")
    for name, points in paths.items():
        label = f"{name}: loss {loss(*points[-1]):.3f}"
        (line,) = axes.plot(*points.T, ".-", linewidth=1, markersize=3, label=label)
        axes.plot(*points[-1], "o", color=line.get_color(), markeredgecolor="black", zorder=3)
    axes.annotate("start", points[0], (-12, 6), textcoords="offset points")
    axes.set_title(title)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


ravine_paths = {
    name: path(optimizer, ravine_gradient, (-9.0, 1.0), 40)
    for name, optimizer in {
        "SGD": partial(fo.SGD, lr=0.038),
        "Momentum": partial(fo.Momentum, lr=0.12, beta=0.7),
        "RMSprop": partial(fo.RMSprop, lr=0.25, alpha=0.9),
        "Adam": partial(fo.Adam, lr=0.4, betas=(0.7, 0.999)),
        "Newton": None,
    }.items()
}
saddle_paths = {
    name: path(optimizer, saddle_gradient, (0.05, 1.0), 80)
    for name, optimizer in {
        "SGD": partial(fo.SGD, lr=0.3),
        "Momentum": partial(fo.Momentum, lr=0.3),
        "RMSprop": partial(fo.RMSprop, lr=0.04, alpha=0.9),
        "Adam": partial(fo.Adam, lr=0.1),
        "Newton": None,
    }.items()
}
condition = fo.curvature.condition_number(ravine_gradient, [-9.0, 1.0])
kind = fo.curvature.classify(saddle_gradient, saddle_paths["Newton"][-1])

figure = Figure(figsize=(9, 6.5), layout="constrained")
top, bottom = figure.subplots(2)
title = f"40 steps in a ravine with condition number {condition:.0f}: SGD zigzags"
draw(top, title, ravine, ravine_paths, np.linspace(-9.6, 1.2), np.linspace(-1.2, 1.3))
title = f"80 steps on a plateau: Newton goes to the {kind}, Adam leaves it"
draw(bottom, title, saddle, saddle_paths, np.linspace(-0.5, 2.7), np.linspace(-0.6, 1.2))
for name, x in {"saddle": 0, "plateau": 0.55, "minimum": 2}.items():
    bottom.text(x, -0.5, name, ha="center", color="0.3")
figure.savefig(output := sys.argv[1] if len(sys.argv) > 1 else "paths.png", dpi=90)
print("wrote", output)
