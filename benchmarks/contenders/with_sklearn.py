"""A whole `fit` on digits in float32, with the defaults but for the layers and the epochs."""

import warnings

import numpy as np
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from benchmarks.timing import Trial, WrongResultError
from benchmarks.workloads import Workload

_EPOCHS = 20  # Left to stop by itself, a fit would end at an epoch that rounding decides.
_CHECKED_EPOCHS = 3  # Rounding grows from one epoch to the next.

warnings.simplefilter("ignore", ConvergenceWarning)


class Theirs(Trial):
    def __init__(self, workload: Workload) -> None:
        images, self.labels = load_digits(return_X_y=True)
        self.images = (images / 16).astype(workload.dtype)
        hidden = tuple(shape[0] for shape in workload.shapes[1:-1:2])
        self.options = {"hidden_layer_sizes": hidden, "random_state": 0}

    def estimator(self) -> neural_network.MLPClassifier:
        return neural_network.MLPClassifier(**self.options, max_iter=_EPOCHS)

    def step(self) -> neural_network.MLPClassifier:
        return self.estimator().fit(self.images, self.labels)

    def check(self) -> None:
        """The first losses must be those of scikit-learn in float64."""
        expected = neural_network.MLPClassifier(**self.options, max_iter=_CHECKED_EPOCHS)
        expected.fit(self.images.astype(np.float64), self.labels)
        model = self.step()
        losses = model.loss_curve_[:_CHECKED_EPOCHS]
        if not np.allclose(losses, expected.loss_curve_, rtol=2e-3, atol=0):
            raise WrongResultError(f"the first losses are {losses}, not {expected.loss_curve_}")
        self.note = f"{model.n_iter_} epochs, to a loss of {model.loss_:.3g}"


class Ours(Theirs):
    def estimator(self) -> neural_network.MLPClassifier:
        from fastoptim.sklearn import MLPClassifier  # A baseline may not have it.

        return MLPClassifier(**self.options, max_iter=_EPOCHS)
