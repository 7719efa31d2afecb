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
from fastoptim._core.training import cross_entropy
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


def _logistic(x: Array) -> None:
    with np.errstate(over="ignore", under="ignore"):  # SciPy's expit takes one element at a time.
        np.exp(np.negative(x, out=x), out=x)
        x += 1
        np.reciprocal(x, out=x)


def _tanh_derivative(output: Array, delta: Array) -> None:
    slope = np.square(output)
    delta *= np.subtract(1, slope, out=slope)


_FASTER: dict[str, Any] = {
    f"inplace{f.__name__}": f for f in (_relu, _relu_derivative, _logistic, _tanh_derivative)
}


def _fastest(function: Callable[..., None]) -> Any:
    """Our equivalent of one of scikit-learn's functions. A user's function is returned as it is."""
    return _FASTER.get(function.__name__, function) if is_defined_in(function, _base) else function


def _sum_of_squares(x: Array | Outer) -> float:
    """For a product that is not stored, this is the bound of Cauchy and Schwarz."""
    if isinstance(x, Outer):
        return _sum_of_squares(x._a) * _sum_of_squares(x._b)
    return float(np.vdot(x, x))


def _loss_and_error(
    model: Any, output: Array, y: Array, sample_weight: Array | None
) -> tuple[Any, Array]:
    """The loss of the last layer's sums, and its gradient times the batch's size or weight."""
    is_binary = model.loss == "log_loss" and model.out_activation_ == "logistic"
    loss_function = mlp.LOSS_FUNCTIONS["binary_log_loss" if is_binary else model.loss]
    activation = mlp.ACTIVATIONS[model.out_activation_]
    usual = sample_weight is None and is_defined_in(loss_function, _base)
    kind = (
        usual and is_defined_in(activation, _base) and (activation.__name__, loss_function.__name__)
    )
    if kind == ("inplace_softmax", "log_loss") and (found := cross_entropy(output, y, None)):
        loss, error = found
        error *= len(y)
        # scikit-learn clips the probabilities, which shows only in the loss of a sure mistake.
        if error.min() > 64 * np.finfo(error.dtype).eps - 1:
            return loss, error
    _fastest(activation)(output)
    error = output - y
    if kind == ("inplace_identity", "squared_loss") and np.isfinite(sum_ := np.vdot(error, error)):
        loss = sum_ / (2 * error.size)
    else:
        loss = loss_function(y, output, sample_weight)
    # Targets in float64 would otherwise make each later product convert float32 weights.
    error = error.astype(output.dtype, copy=False)
    if sample_weight is not None:
        error *= sample_weight[:, None]
    return loss, error


def _loss_and_gradients(
    model: Any, X: Any, y: Array, sample_weight: Array | None
) -> tuple[Any, list[Gradient], list[Gradient]] | None:
    """The result of `_backprop`, or None if the step could not take these gradients."""
    total = len(y) if sample_weight is None else sample_weight.sum()
    if not total > 0:  # The decay would be negative, which a kernel refuses.
        return None
    inputs: list[Any] = []
    output = X
    for weights, bias in zip(model.coefs_, model.intercepts_, strict=True):
        if inputs:
            _fastest(mlp.ACTIVATIONS[model.activation])(output)
        inputs.append(output)
        output = output @ weights
        output += bias
    loss, delta = _loss_and_error(model, output, y, sample_weight)
    penalty = sum(np.vdot(w, w) for w in model.coefs_)
    loss += 0.5 * model.alpha * penalty / total
    scale = 1 / float(total)
    decay = float(model.alpha) * scale

    coef_grads, intercept_grads, squares, ones = [], [], 0.0, np.ones(len(y), delta.dtype)
    with np.errstate(all="ignore"):  # After an overflow, scikit-learn's own code takes the batch.
        for i in reversed(range(len(inputs))):
            product, sums = _product(inputs[i], delta), ones @ delta
            squares += _sum_of_squares(product) + _sum_of_squares(sums)
            coef_grads.append(Gradient(product, scale, decay))
            intercept_grads.append(Gradient(sums, scale))
            if i:
                delta = delta @ model.coefs_[i].T
                _fastest(mlp.DERIVATIVES[model.activation])(inputs[i], delta)
    # Adam squares the gradient, in the dtype of the weights here and in that of the targets in
    # scikit-learn.
    largest = squares * scale * scale + decay * decay * float(penalty)
    if not largest < float(np.finfo(model.coefs_[0].dtype).max) / 4:
        return None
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
