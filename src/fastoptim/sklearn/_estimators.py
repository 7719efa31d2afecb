"""The estimators, which are plain subclasses on a release whose internals we do not know."""

import warnings
from typing import TYPE_CHECKING

import sklearn
from sklearn import neural_network

# FusedStep imports and replaces private names, which any release may change.
_KNOWN_RELEASES = ("1.7.", "1.8.", "1.9.", "1.10.")

if TYPE_CHECKING or sklearn.__version__.startswith(_KNOWN_RELEASES):
    from fastoptim.sklearn._backprop import FusedStep
else:
    warnings.warn(
        "fastoptim.sklearn knows the internals of scikit-learn 1.7 to 1.10, and this is "
        f"{sklearn.__version__}. The estimators will train with scikit-learn's own, slower code",
        stacklevel=2,
    )

    class FusedStep:
        pass


class MLPClassifier(FusedStep, neural_network.MLPClassifier):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier`, with compiled solvers.

    The arguments, attributes and methods are scikit-learn's, and so are the losses, to rounding.
    The solvers are `fastoptim.Adam(eps_mode="uncorrected")` and
    `fastoptim.SGD(lr_in_velocity=True)`, with a weight decay of `alpha/batch_size` on `coefs_`, and
    `fastoptim.scipy.lbfgs`, whose line search may take another path to a minimum.

    ```python
    model = MLPClassifier(hidden_layer_sizes=(512, 512)).fit(X.astype(np.float32), labels)
    ```
    """


class MLPRegressor(FusedStep, neural_network.MLPRegressor):  # type: ignore[misc]
    """`sklearn.neural_network.MLPRegressor`, with the step that `MLPClassifier` describes.

    ```python
    model = MLPRegressor(hidden_layer_sizes=(512, 512)).fit(X.astype(np.float32), targets)
    ```
    """
