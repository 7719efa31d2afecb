"""Each public class and module has an example in its docstring, and the examples run."""

import inspect

import numpy as np
import pytest
from doc_pages import BLOCK

import fastoptim as fo

MODULES = [fo, fo.curvature, fo.kernels, fo.schedules]
MEMBERS = [getattr(m, name) for m in (fo, fo.training, fo.constrained) for name in m.__all__]
MEMBERS = [m for m in MEMBERS if inspect.isclass(m) or inspect.isfunction(m)]
SETTINGS = (fo.info, fo.get_num_threads, fo.set_num_threads)


@pytest.mark.parametrize("owner", [x for x in MODULES + MEMBERS if x not in SETTINGS])
def test_the_example_runs(owner):
    (example,) = BLOCK.findall(inspect.getdoc(owner))
    params = np.ones(2)
    exec(example, {"fastoptim": fo, "np": np, "params": params, "grads": np.ones(2)})
    assert (params < 1).all() == ("step(grads)" in example)
