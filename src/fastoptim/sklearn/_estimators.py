"""The estimators. Only the work on one batch is ours; the loop around it is scikit-learn's."""

from inspect import signature
from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.neural_network._base import ACTIVATIONS, DERIVATIVES, LOSS_FUNCTIONS

from fastoptim import Outer
from fastoptim._types import Array
from fastoptim.sklearn._solvers import Gradient, adopt

# Outer saves a pass over the weights. That shows in a large layer whose product is cheap.
_OUTER_MAX_BATCH = 64
_OUTER_MIN_WEIGHTS = 1 << 18


def _product(inputs: Any, delta: Array) -> Array | Outer:
    """`inputs.T @ delta`, left to the step where that is faster. `inputs` may be sparse."""
    batch, size = len(delta), inputs.shape[1] * delta.shape[1]
    # NumPy is slow on the product of a column and a row.
    gains = batch == 1 or (batch <= _OUTER_MAX_BATCH and size >= _OUTER_MIN_WEIGHTS)
    if gains and isinstance(inputs, np.ndarray):
        return Outer(inputs, delta, copy=False)
    product: Array = inputs.T @ delta
    return product


def _relu(x: Array) -> None:
    np.maximum(x, np.zeros(x.shape[1], x.dtype), out=x)  # NumPy is slower with a scalar.


def _relu_derivative(output: Array, delta: Array) -> None:
    delta *= output != 0  # scikit-learn assigns through a mask, which mispredicts its branches.


_ACTIVATIONS = ACTIVATIONS | {"relu": _relu}
_DERIVATIVES = DERIVATIVES | {"relu": _relu_derivative}


class _FusedStep:
    def _backprop(
        self: Any,
        X: Any,
        y: Array,
        sample_weight: Array | None,
        activations: list[Any],
        deltas: list[Any],
        coef_grads: list[Any],
        intercept_grads: list[Any],
    ) -> Any:
        """Returns the batch's loss, and the gradients of `coefs_` and of `intercepts_`."""
        if self.solver == "lbfgs":
            arguments = X, y, sample_weight, activations, deltas, coef_grads, intercept_grads
            return super()._backprop(*arguments)  # type: ignore[misc]
        adopt(self._optimizer)
        inputs, output = [], X
        for weights, bias in zip(self.coefs_, self.intercepts_, strict=True):
            inputs.append(output)
            output = output @ weights
            output += bias
            is_last = len(inputs) == len(self.coefs_)
            _ACTIVATIONS[self.out_activation_ if is_last else self.activation](output)
        is_binary = self.loss == "log_loss" and self.out_activation_ == "logistic"
        loss_function = LOSS_FUNCTIONS["binary_log_loss" if is_binary else self.loss]
        loss = loss_function(y, output, sample_weight)
        total = len(y) if sample_weight is None else sample_weight.sum()
        loss += 0.5 * self.alpha * sum(np.vdot(w, w) for w in self.coefs_) / total
        scale = 1 / float(total)
        decay = float(self.alpha) * scale

        # Targets in float64 would otherwise make each product below convert float32 weights.
        delta = (output - y).astype(output.dtype, copy=False)
        if sample_weight is not None:
            delta *= sample_weight[:, None]
        for i, weights in reversed(list(enumerate(self.coefs_))):
            if decay >= 0:
                coef_grads[i] = Gradient(_product(inputs[i], delta), scale, decay)
            else:  # The sample weights have a negative sum, and a kernel takes no negative decay.
                coef_grads[i] = Gradient(inputs[i].T @ delta + self.alpha * weights, scale)
            intercept_grads[i] = Gradient(delta.sum(0), scale)
            if i:
                delta = delta @ weights.T
                _DERIVATIVES[self.activation](inputs[i], delta)
        return loss, coef_grads, intercept_grads


def _refuse_other_internals() -> None:
    """A fork or a patch may differ from the release whose number it has."""
    theirs = getattr(neural_network.MLPClassifier, "_backprop", lambda: None)
    if list(signature(theirs).parameters) != list(signature(_FusedStep._backprop).parameters):
        raise ImportError(
            "fastoptim.sklearn does not know the internals of this scikit-learn: its MLPs' "
            "_backprop is not that of a release. Import the estimators from sklearn.neural_network"
        )


_refuse_other_internals()


class MLPClassifier(_FusedStep, neural_network.MLPClassifier):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier`, with a compiled step for `"adam"` and `"sgd"`.

    The arguments, attributes and methods are scikit-learn's, and so are the losses, to rounding.
    The solvers are `fastoptim.Adam(eps_mode="uncorrected")` and
    `fastoptim.SGD(lr_in_velocity=True)`, with a weight decay of `alpha/batch_size` on `coefs_`.

    ```python
    model = MLPClassifier(hidden_layer_sizes=(512, 512)).fit(X.astype(np.float32), labels)
    ```
    """


class MLPRegressor(_FusedStep, neural_network.MLPRegressor):  # type: ignore[misc]
    """`sklearn.neural_network.MLPRegressor`, with the step that `MLPClassifier` describes.

    ```python
    model = MLPRegressor(hidden_layer_sizes=(512, 512)).fit(X.astype(np.float32), targets)
    ```
    """
