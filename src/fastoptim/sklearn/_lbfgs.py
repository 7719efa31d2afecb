"""`solver="lbfgs"`, with our L-BFGS in the place of SciPy's."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from sklearn.neural_network._multilayer_perceptron import _pack
from sklearn.utils.optimize import _check_optimize_result

from fastoptim.scipy import lbfgs


def fit_lbfgs(model: Any, X: Any, *batch_and_buffers: Any) -> None:
    """Takes the arguments of `_fit_lbfgs` but the last, and sets the attributes that it sets."""
    arrays = model.coefs_ + model.intercepts_
    spans = list(pairwise(accumulate((a.size for a in arrays), initial=0)))
    model._coef_indptr = [(*span, w.shape) for span, w in zip(spans, model.coefs_, strict=False)]
    model._intercept_indptr = spans[len(model.coefs_) :]
    # The weights become float64, as in scikit-learn, so every product would convert X again.
    X = X.astype(np.float64, copy=False)
    y, sample_weight, activations, *buffers = batch_and_buffers
    result = lbfgs(
        model._loss_grad_lbfgs,
        _pack(model.coefs_, model.intercepts_),
        args=(X, y, sample_weight, [X, *activations[1:]], *buffers),
        jac=True,
        maxfun=model.max_fun,
        maxiter=model.max_iter,
        gtol=model.tol,
        disp=bool(model.verbose),
    )
    model.n_iter_ = _check_optimize_result("lbfgs", result, model.max_iter)
    model.loss_ = result.fun
    model._unpack(result.x)
