"""Arrays that a step cannot use. The fault is always in the last one, so that half a step shows."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from observing import bits, refused

import fastoptim as fo


def read_only():
    array = np.ones(4)
    array.flags.writeable = False
    return array


BAD_PARAMETERS = [
    (np.ones(4, np.int64), TypeError, "has dtype int64"),
    (np.ones(4, bool), TypeError, "has dtype bool"),
    (np.ones(4, np.float16), TypeError, "has dtype float16"),
    (np.ones(4, "m8[s]"), TypeError, "has dtype timedelta64[s]"),
    (read_only(), ValueError, "is read-only (copy it with np.array(x)"),
    (np.zeros(33, np.uint8)[1:].view(float), ValueError, "is unaligned (use a copy)"),
    (np.ones(4, np.dtype(float).newbyteorder()), ValueError, "is byte-swapped (convert it"),
    (as_strided(np.ones(1), (4,), (0,)), ValueError, "has strides that may make its elements"),
    (np.ma.ones(4), TypeError, "is a masked array (use its .data)"),
    (1.0, TypeError, "is a float, which cannot be updated in place (wrap a number as np.array(x)"),
    (np.float64(1), TypeError, "is a float64, which cannot be updated in place (wrap a number"),
    ({}.values(), TypeError, "is a dict_values, which cannot be updated in place (use NumPy"),
]


@pytest.fixture
def run():
    params = {"first": np.ones(4), "last": np.ones(4)}
    opt = fo.Adam(params, ema=0.9)
    opt.step({"first": np.ones(4), "last": np.ones(4)})
    return params, opt


@pytest.mark.parametrize(("bad", "kind", "problem"), BAD_PARAMETERS)
def test_a_bad_parameter_is_refused_at_the_start_and_at_a_step(run, bad, kind, problem):
    with refused(kind, f"parameter 'last' {problem}"):
        fo.Adam({"first": np.ones(4), "last": bad})
    params, opt = run
    params["last"] = bad
    with refused(kind, f"parameter 'last' {problem}", params, opt):
        opt.step({"first": np.ones(4), "last": np.ones(4)})


def test_a_parameter_that_turns_read_only_is_refused_until_it_is_writable_again(run):
    params, opt = run
    params["last"].flags.writeable = False
    with refused(ValueError, "parameter 'last' is read-only", params, opt):
        opt.step({"first": np.ones(4), "last": np.ones(4)})
    params["last"].flags.writeable = True
    opt.step({"first": np.ones(4), "last": np.ones(4)})
    assert_array_equal(params["last"], params["first"])
    assert opt.step_count == 2


ROWS = np.ones(2)
BAD_GRADIENTS = [
    (np.ones(5), ValueError, "has shape (5,) but its parameter has shape (4,); nothing was"),
    (np.ones((4, 1)), ValueError, "has shape (4, 1) but its parameter has shape (4,)"),
    (np.ones(1), ValueError, "has shape (1,) but"),
    (1.0, ValueError, "has shape () but"),
    (np.ones(4, complex), TypeError, "has dtype complex128 (it must be an array of real numbers)"),
    (np.array(list("1234")), TypeError, "has dtype <U1"),
    ([1, 2, 3, None], TypeError, "has dtype object"),
    ([1, 2, 3, [4]], ValueError, "is not an array"),
    (iter([1, 2, 3, 4]), TypeError, "is a list_iterator"),
    (np.ma.masked_equal([1, 2, 3, 4], 2), TypeError, "has masked elements (fill them"),
    (fo.Rows([0, 4], ROWS), IndexError, "has row id 4 but its parameter has 4 rows"),
    (fo.Rows([0, -1], ROWS), IndexError, "has row id -1 but"),
    (fo.Rows([0, 2**32], ROWS), IndexError, "has row id 4294967296 but"),
    (fo.Rows(np.array([0, 2**64 - 1], np.uint64), ROWS), IndexError, "has row id"),
    (fo.Rows([0.0, 1.0], ROWS), TypeError, "has ids of dtype float64 (they must be plain"),
    (fo.Rows([True, False], ROWS), TypeError, "has ids of dtype bool"),
    (fo.Rows(slice(2), ROWS), TypeError, "has ids of dtype object"),
    (fo.Rows([0, 1, 2], ROWS), ValueError, "has values of shape (2,) but its ids and its"),
    (fo.Rows([0, 1], np.ones((2, 1))), ValueError, "has values of shape (2, 1) but"),
    (fo.Rows([0, 1], ROWS * 1j), TypeError, "has dtype complex128"),
    (fo.Rows([0, 1], None), TypeError, "is a NoneType"),
    (fo.Rows([0], fo.Rows([0], [1])), TypeError, "has Rows as its values"),
]


@pytest.mark.parametrize(("bad", "kind", "problem"), BAD_GRADIENTS)
def test_a_bad_gradient_is_refused_and_leaves_no_trace(run, bad, kind, problem):
    params, opt = run
    with refused(kind, f"gradient 'last' {problem}", params, opt):
        opt.step({"first": np.ones(4), "last": bad})
    opt.step({"first": np.full(4, 3), "last": np.full(4, 3)})

    control = {"first": np.ones(4), "last": np.ones(4)}
    undisturbed = fo.Adam(control, ema=0.9)
    for g in (1, 3):
        undisturbed.step({"first": np.full(4, g), "last": np.full(4, g)})
    assert bits([params, opt]) == bits([control, undisturbed])


def test_a_0d_parameter_has_no_rows():
    p = np.array(1.0)
    with refused(ValueError, "the gradient is Rows but its parameter is 0-d", p):
        fo.SGD(p).step(fo.Rows([0], [1.0]))


@pytest.mark.parametrize("scale", [np.nan, np.inf, 1j, "2", None, 10**400])
def test_grad_scale_must_be_a_finite_number(run, scale):
    params, opt = run
    with refused(ValueError, "grad_scale must be a finite number", params, opt):
        opt.step({"first": np.ones(4), "last": np.ones(4)}, grad_scale=scale)
