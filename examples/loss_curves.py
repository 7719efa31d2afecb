"""Draws loss curves on digits, and the schedules: `loss_curves.py [FIGURE]`."""

import sys
from functools import partial

import numpy as np
from digits import forward, gradients, x_test, x_train, y_test, y_train
from matplotlib.figure import Figure

import fastoptim as fo
from fastoptim import schedules

EPOCHS, PATIENCE = 60, 5


def train(optimizer, batch_size):
    """The held-out loss after each epoch, and that of the weights that early stopping restores."""
    rng = np.random.default_rng(0)
    layers = [{"W": rng.normal(0, 0.15, (64, n)), "b": np.zeros(n)} for n in (64, 10)]

    def held_out_loss():
        return fo.training.softmax_cross_entropy(forward(layers, x_test)[-1], y_test)[0]

    opt, stopper = optimizer(layers), fo.training.EarlyStopping(layers, PATIENCE)
    losses = [held_out_loss()]
    while not stopper.update(losses[-1]) and len(losses) <= EPOCHS:
        # The three rows left over from batches of 64 would end each epoch with a wild step.
        for x, y in fo.training.minibatches(
            x_train, y_train, batch_size=batch_size, drop_last=True, rng=rng
        ):
            opt.step(gradients(layers, x, y))
        losses.append(held_out_loss())
    stopper.restore()
    return np.array(losses), held_out_loss()


by_batch = {
    "full batch, lr 0.3": train(partial(fo.SGD, lr=0.3), None),
    "batches of 64, lr 0.3": train(partial(fo.SGD, lr=0.3), 64),
    "single samples, lr 0.02": train(partial(fo.SGD, lr=0.02), 1),
}
rates = {fo.SGD: 0.3, fo.Momentum: 0.3, fo.Adagrad: 0.1, fo.RMSprop: 0.003, fo.Adam: 0.01}
rates |= {fo.AdamW: 0.01, fo.Adamax: 0.02, fo.NAdam: 0.01, fo.RAdam: 0.02}
rates |= {fo.Adadelta: 1, fo.Lion: 0.001}
by_optimizer = {
    f"{rule.__name__}, lr {lr}": train(partial(rule, lr=lr), 64) for rule, lr in rates.items()
}
decays = {
    "inverse_time": schedules.inverse_time(1, 0.5, steps_per_epoch=10),
    "exponential": schedules.exponential(1, 0.96),
    "inverse_sqrt": schedules.inverse_sqrt(1),
    "piecewise": schedules.piecewise([40, 80], [1, 0.5, 0.1]),
}
spans = {
    "linear": schedules.linear(1, 0, 100),
    "cosine": schedules.cosine(1, 100),
    "one_cycle": schedules.one_cycle(1, 100),
    "warmup, then cosine": schedules.warmup(schedules.cosine(1, 90), 10),
}

figure = Figure(figsize=(10, 7), layout="constrained")
loss_axes, rate_axes = figure.subplots(2, 2, height_ratios=(5, 3))
titles = "SGD: smaller batches need fewer epochs", "Optimizers, with batches of 64"
for axes, title, runs in zip(loss_axes, titles, (by_batch, by_optimizer), strict=True):
    for i, (name, (losses, restored)) in enumerate(runs.items()):
        (line,) = axes.semilogy(losses, label=name, color=f"C{i}" if i < 10 else "k", lw=1.2)
        axes.plot(losses.argmin(), restored, "o", color=line.get_color(), mec="white", zorder=3)
    axes.set(title=title, xlabel="epoch (dots: the weights that early stopping keeps)")
    axes.set(ylabel="held-out loss", ylim=(0.05, 3))
    axes.set_yticks([0.05, 0.1, 0.3, 1, 3], ["0.05", "0.1", "0.3", "1", "3"])
    axes.legend(ncols=1 + len(runs) // 6, fontsize="small")
titles = "Schedules for a run of any length", "Schedules for a run of 100 steps"
for axes, title, curves in zip(rate_axes, titles, (decays, spans), strict=True):
    for name, schedule in curves.items():
        axes.plot([schedule(k) for k in range(121)], label=name)
    axes.set(title=title, xlabel="step", ylabel="learning rate")
    axes.legend(fontsize="small", loc="upper right")
figure.savefig(output := sys.argv[1] if len(sys.argv) > 1 else "loss_curves.png", dpi=85)
print("wrote", output)
