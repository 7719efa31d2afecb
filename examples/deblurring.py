"""Sharpens a blurred picture of stars with L-BFGS: `deblurring.py [FIGURE]`."""

import sys

import numpy as np
from matplotlib.figure import Figure

import fastoptim as fo

SIZE, EVALUATIONS = 96, 300
rng = np.random.default_rng(0)
stars = rng.uniform(0.5, 1, (SIZE, SIZE)) * (rng.random((SIZE, SIZE)) < 0.012)
frequency = np.hypot(np.fft.fftfreq(SIZE)[:, None], np.fft.rfftfreq(SIZE))


def blurred(image):
    return np.fft.irfft2(np.fft.rfft2(image) * np.exp(-((7 * frequency) ** 2)))


photo = blurred(stars) + 0.002 * rng.standard_normal(stars.shape)


def objective(image, losses):
    def loss_and_grads():
        residual = blurred(image) - photo
        losses.append(np.sum(residual**2) / 2)
        return losses[-1], blurred(residual)  # A symmetric blur is its own transpose.

    return loss_and_grads


images = {"the photo": photo}
curves = {"L-BFGS": []}
for name, bounds, losses in (
    ("no bounds", None, []),
    ("bounds=(0, None)", (0, None), curves["L-BFGS"]),
):
    images[name] = image = np.zeros_like(photo)
    opt = fo.LBFGS(image, bounds=bounds)
    print(opt.minimize(objective(image, losses), max_evaluations=EVALUATIONS))

for lr in 0.01, 0.1, 1:
    image = np.zeros_like(photo)
    adam = fo.Adam(image, lr=lr, bounds=(0, None))
    loss_and_grads = objective(image, curves.setdefault(f"Adam, lr={lr}", []))
    for _ in range(EVALUATIONS):
        adam.step(loss_and_grads()[1])

figure = Figure(figsize=(11, 3), layout="constrained")
*panels, plot = figure.subplots(1, 4)
for axes, (name, image) in zip(panels, images.items(), strict=True):
    axes.imshow(image, "gray", vmin=0, vmax=0.6 * image.max())
    axes.set(title=name, xticks=[], yticks=[])
lowest = min(map(min, curves.values()))
for name, losses in curves.items():
    plot.semilogy(np.minimum.accumulate(losses) - lowest, label=name)
plot.set(title="with bounds", xlabel="evaluations", ylabel="loss above the lowest", ylim=(1e-9, 10))
plot.legend(fontsize="small")
figure.savefig(output := sys.argv[1] if len(sys.argv) > 1 else "deblurring.png", dpi=85)
print("wrote", output)
