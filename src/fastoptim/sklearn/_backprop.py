"""The work on one batch. The loop around it is scikit-learn's.

A batch goes to scikit-learn's own code wherever ours might give another result: a user has replaced
one of its methods, or the numbers are too large for the dtype of the weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.neural_network import _base
from sklearn.neural_network import _multilayer_perceptron as mlp

from fastoptim import Outer
from fastoptim._types import Array
from fastoptim.sklearn._lbfgs import fit_lbfgs
from fastoptim.sklearn._solvers import Gradient, adopt, is_defined_in

# Outer saves a pass over the weights. That shows in a large layer whose product is cheap.
_OUTER_MAX_BATCH = 64
_OUTER_MIN_WEIGHTS = 1 << 18

# Our _backprop skips the first two, and gives gradients that an override of the third cannot read.
_HOOKS = ("_forward_pass", "_compute_loss_grad", "_fit_stochastic")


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


_FASTER: dict[str, Any] = {"inplace_relu": _relu, "inplace_relu_derivative": _relu_derivative}


def _fastest(function: Callable[..., None]) -> Any:
    """Our equivalent of one of scikit-learn's functions. A user's function is returned as it is."""
    return _FASTER.get(function.__name__, function) if is_defined_in(function, _base) else function


def _sum_of_squares(matrix: Any) -> float:
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    return float(np.vdot(values, values))


def _loss_and_gradients(
    model: Any, X: Any, y: Array, sample_weight: Array | None
) -> tuple[Any, list[Gradient], list[Gradient]] | None:
    """The result of `_backprop`, or None if the step could not take these gradients."""
    total = len(y) if sample_weight is None else sample_weight.sum()
    if not total > 0:  # The decay would be negative, which a kernel refuses.
        return None
    inputs, output = [], X
    for weights, bias in zip(model.coefs_, model.intercepts_, strict=True):
        inputs.append(output)
        output = output @ weights
        output += bias
        is_last = len(inputs) == len(model.coefs_)
        _fastest(mlp.ACTIVATIONS[model.out_activation_ if is_last else model.activation])(output)
    is_binary = model.loss == "log_loss" and model.out_activation_ == "logistic"
    loss_function = mlp.LOSS_FUNCTIONS["binary_log_loss" if is_binary else model.loss]
    loss = loss_function(y, output, sample_weight)
    penalty = sum(np.vdot(w, w) for w in model.coefs_)
    loss += 0.5 * model.alpha * penalty / total
    scale = 1 / float(total)
    decay = float(model.alpha) * scale

    # Targets in float64 would otherwise make each product below convert float32 weights.
    delta = (output - y).astype(output.dtype, copy=False)
    if sample_weight is not None:
        delta *= sample_weight[:, None]
    coef_grads, intercept_grads = [], []
    for i, weights in reversed(list(enumerate(model.coefs_))):
        # Adam squares the gradient, in the dtype of the weights here and in that of the targets in
        # scikit-learn. By Cauchy-Schwarz this bounds the square, for the intercepts too.
        square = max(_sum_of_squares(inputs[i]), len(y)) * _sum_of_squares(delta) * scale * scale
        if not square + decay * decay * float(penalty) < float(np.finfo(weights.dtype).max) / 4:
            return None
        coef_grads.append(Gradient(_product(inputs[i], delta), scale, decay))
        intercept_grads.append(Gradient(delta.sum(0), scale))
        if i:
            delta = delta @ weights.T
            _fastest(mlp.DERIVATIVES[model.activation])(inputs[i], delta)
    return loss, coef_grads[::-1], intercept_grads[::-1]


def _as_arrays(model: Any, loss: Any, coefs: list[Gradient], intercepts: list[Gradient]) -> Any:
    pairs = zip(coefs, model.coefs_, strict=True)
    penalized = [g.scale * np.asarray(g.value) + g.decay * weights for g, weights in pairs]
    return loss, penalized, [g.scale * g.value for g in intercepts]


class FusedStep:
    def _backprop(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """Returns the batch's loss, and the gradients of `coefs_` and of `intercepts_`."""
        theirs = super()._backprop  # type: ignore[misc]
        if (
            getattr(self._backprop, "__func__", None) is _FUSED_BACKPROP
            and is_defined_in(theirs, mlp)
            and all(is_defined_in(getattr(self, hook), mlp) for hook in _HOOKS)
            and (self.solver == "lbfgs" or adopt(self._optimizer, self.coefs_ + self.intercepts_))
        ):
            result = _loss_and_gradients(self, *arguments[:3])
            if result is not None:
                return _as_arrays(self, *result) if self.solver == "lbfgs" else result
        return theirs(*arguments, **keywords)

    def _fit_lbfgs(self: Any, *arguments: Any) -> None:
        theirs = super()._fit_lbfgs  # type: ignore[misc]
        if is_defined_in(theirs, mlp):
            fit_lbfgs(self, *arguments[:-1])
        else:
            theirs(*arguments)


_FUSED_BACKPROP = FusedStep._backprop
