"""scikit-learn's multi-layer perceptrons, with fastoptim's step inside.

```python
from fastoptim.sklearn import MLPClassifier  # was: from sklearn.neural_network

model = MLPClassifier(hidden_layer_sizes=(512, 512)).fit(X, y)
```
"""

import sklearn as _sklearn

# The estimators replace private methods, which any release may change. So this check comes first.
if _sklearn.__version__.split(".")[:2] not in (["1", "7"], ["1", "8"], ["1", "9"]):
    raise ImportError(
        "fastoptim.sklearn knows the internals of scikit-learn 1.7 to 1.9, and this is "
        f"{_sklearn.__version__}. Install 'scikit-learn>=1.7,<1.10', or import the estimators "
        "from sklearn.neural_network"
    )

from fastoptim.sklearn._estimators import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
