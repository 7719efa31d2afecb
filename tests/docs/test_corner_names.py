"""The sweep for slow corners has a case for each public name."""

import re

import fastoptim as fo
from benchmarks.cases.corners import CASES

UNTIMED = {"ConvergenceError", "Optimizer", "get_num_threads", "info", "set_num_threads"}


def test_each_public_name_has_a_corner():
    modules = fo, fo.constrained, fo.curvature, fo.kernels, fo.schedules, fo.training
    names = {name for module in modules for name in module.__all__} - UNTIMED
    names -= {module.__name__.removeprefix("fastoptim.") for module in (*modules, fo.reference)}
    assert names - set(re.findall(r"\w+", " ".join(CASES))) == set()
