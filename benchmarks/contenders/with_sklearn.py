"""A whole `fit` on digits in float32, with the defaults but for the workload's options."""

import warnings

import numpy as np
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from benchmarks.workloads import Workload
from benchmarks.workloads.training import Run, Training

warnings.simplefilter("ignore", ConvergenceWarning)


class Theirs(Training):
    def __init__(self, workload: Workload) -> None:
        images, self.labels = load_digits(return_X_y=True)
        self.options = workload.options | {"random_state": 0}
        self.images = (images / 16).astype(np.float32)

    def estimator(self) -> neural_network.MLPClassifier:
        return neural_network.MLPClassifier(**self.options)

    def new_run(self) -> Run:
        model = self.estimator()
        return lambda: model.fit(self.images, self.labels), lambda: float(model.loss_)


class Ours(Theirs):
    def estimator(self) -> neural_network.MLPClassifier:
        from fastoptim.sklearn import MLPClassifier  # A baseline may not have it.

        return MLPClassifier(**self.options)
