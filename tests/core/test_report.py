"""`report=True` against NumPy's norms."""

import copy
import itertools

import numpy as np
import pytest
from array_cases import bfloat16, widened
from numpy.linalg import norm
from observing import bits
from optimizer_table import each_class, each_precision

import fastoptim as fo
from fastoptim._core import runtime


@each_class
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
def test_report_has_the_norms_and_changes_no_bit(variant, dtype):
    rng = np.random.default_rng(0)
    shapes = {"dense": (70, 500), "outer": (9, 20), "rows": (30, 4), "bias": (5,), "idle": (2,)}
    params = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    opt = variant.build(params, lr=0.1, weight_decay=0.1, clip_norm=1, ema=0.9, bounds=(-2, 2))
    twin, twin_params = copy.deepcopy((opt, params))
    for _ in range(2):
        grads = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        grads["outer"] = fo.Outer(rng.normal(size=(3, 9)), rng.normal(size=(3, 20)))
        grads["rows"] = variant.gradient(fo.Rows([4, 9, 4], grads["rows"][:3]), shapes["rows"])
        before = {name: widened(p) for name, p in params.items()}
        report = opt.step(grads | {"idle": None}, -0.5, report=True)
        assert twin.step(grads | {"idle": None}, -0.5) is None
        assert list(report) == list(shapes)[:-1]
        for name, norms in report.items():
            g, p = np.zeros(shapes[name]) + grads[name], widened(params[name])
            touched = p[[4, 9]] if isinstance(grads[name], fo.Rows) else p
            expected = 0.5 * norm(np.asarray(g)), norm(p - before[name]), norm(touched)
            assert (norms.gradient, norms.update, norms.weight) == pytest.approx(expected, rel=1e-4)
    assert bits([params, opt]) == bits([twin_params, twin])


@each_precision
def test_report_is_the_same_on_any_threads_and_instruction_set(restore_runtime, dtype):
    g, reports = np.random.default_rng(0).standard_normal(300_013, dtype), []
    for threads, isa in itertools.product((1, 2, 5), fo.info()["available_isas"]):
        fo.set_num_threads(threads)
        runtime.set_isa(isa)
        reports.append(fo.AdamW(p := g.copy(), lr=0.1).step(g, report=True)[""])
    assert reports[1:] == reports[:-1]
    assert reports[0] == pytest.approx([norm(widened(x)) for x in (g, p - g, p)], rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float32, 1e-20), (np.float32, 1e19), (np.float64, 1e-200), (np.float64, 1e200)],
)
@pytest.mark.parametrize("length", [100, 70_001])
@pytest.mark.parametrize("bounds", [None, (-1e30, None)])
def test_report_has_the_norms_whose_squares_leave_the_range(dtype, size, length, bounds):
    params = {"far": np.full(length, 3 * size, dtype), "near": np.full(4, 3, dtype)}
    grads = {"far": np.full(length, 2 * size, dtype), "near": np.full(4, 2, dtype)}
    report = fo.SGD(params, lr=0.5, bounds=bounds).step(grads, report=True)
    expected = np.sqrt(length) * size * np.array([2, 1, 2])
    assert report["far"] == pytest.approx(expected, rel=1e-5, abs=0)
    assert report["near"] == (4, 2, 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
@pytest.mark.parametrize("optimizer", [fo.SGD, fo.LAMB])
def test_report_leaves_out_weights_that_are_a_mask(dtype, optimizer):
    p = np.full(300, 2, dtype)
    p[7] = -np.inf
    norms = optimizer(p, lr=0.5).step(np.ones(300), report=True)[""]
    finite = np.delete(widened(p), 7)
    assert (norms.update, norms.weight) == pytest.approx((norm(finite - 2), norm(finite)), rel=1e-5)


def test_a_skipped_step_reports_nothing():
    assert fo.SGD(np.ones(1), nonfinite="skip").step([np.nan], report=True) == {}
