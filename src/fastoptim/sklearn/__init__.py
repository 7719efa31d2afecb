"""scikit-learn's multi-layer perceptrons, with fastoptim's step inside.

```python
from fastoptim.sklearn import MLPClassifier  # was: from sklearn.neural_network

model = MLPClassifier(hidden_layer_sizes=(512, 512)).fit(X, y)
```
"""

from fastoptim.sklearn._estimators import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
