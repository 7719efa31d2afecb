"""Draws averages of the Nile's yearly flow, with and without correction: `averages.py [FIGURE]`.

The data is in the public domain, and statsmodels ships it. Its source is G. W. Cobb, "The Problem
of the Nile: Conditional Solution to a Changepoint Problem", Biometrika 65.2 (1978), 243-51.
"""

import sys

from matplotlib.figure import Figure
from statsmodels.datasets import nile

import fastoptim as fo

data = nile.load_pandas().data
years, flow = data["year"], data["volume"]
corrected = {beta: fo.ewma(flow, beta) for beta in (0.5, 0.9, 0.98)}
uncorrected = {beta: fo.ewma(flow, beta, bias_correction=False) for beta in corrected}

figure = Figure(figsize=(10, 3.6), layout="constrained")
for axes, beta in zip(figure.subplots(1, 3, sharey=True), corrected, strict=True):
    axes.plot(years, flow, ".", color="0.65", markersize=4, label="measured")
    axes.plot(years, corrected[beta], label="with bias correction")
    axes.plot(years, uncorrected[beta], "--", label="without")
    axes.set(title=f"beta = {beta}: about {1 / (1 - beta):.0f} years", xlabel="year")
figure.axes[0].set(ylabel="the Nile's flow at Aswan, $10^8$ m³", ylim=(0, None))
figure.axes[0].legend(loc="lower right")
figure.savefig(output := sys.argv[1] if len(sys.argv) > 1 else "averages.png", dpi=85)
print("wrote", output)
