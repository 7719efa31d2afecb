"""Complex parameters are pairs of reals."""

import numpy as np
import pytest
from observing import bits, refused, saved
from optimizer_table import FULLEST, each_of

import fastoptim as fo


def pairs(z):
    return np.stack([np.real(z), np.imag(z)], -1)


@each_of(FULLEST, lambda v: v.cls not in (fo.Adafactor, fo.Muon))
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_run_equals_that_of_the_pairs_and_resumes(variant, dtype):
    rng, tolerance = np.random.default_rng(0), 50 * float(np.finfo(dtype).eps)

    def draw():
        return rng.normal(size=(4, 6)).view(complex).astype(dtype)

    z = np.asfortranarray(draw())[::-1]
    x = pairs(z)
    opt, twin = (variant.build(p, lr=0.1, ema=0.9, clip_norm=3) for p in (z, x))
    for g in (draw(), draw().real, np.asfortranarray(draw()).astype(">c16")):
        opt.accumulate(g)
        twin.accumulate(pairs(g))
        assert opt.step(g, report=True)[""] == pytest.approx(
            twin.step(pairs(g), report=True)[""], rel=tolerance
        )
    with opt.averaged(), twin.averaged():
        np.testing.assert_allclose(pairs(z), x, rtol=0, atol=tolerance)
    np.testing.assert_allclose(pairs(z), x, rtol=0, atol=tolerance)

    file = saved(opt)
    resumed = variant.build(np.zeros_like(z), ema=0.9, clip_norm=3)
    resumed.load(file)
    assert bits([resumed.params, resumed]) == bits([z, opt])


def test_every_kind_of_gradient_and_a_table_that_grows():
    params = {"gain": np.zeros((), complex), "W": np.zeros((1, 2), complex)}
    opt = fo.SGD(params, lr=1, momentum=0.5, maximize=True)
    opt.step({"gain": 1j, "W": fo.Outer([1j], [1, 1j])})
    opt.params = params = params | {"W": np.pad(params["W"], [(0, 1), (0, 0)])}
    opt.step({"gain": 2, "W": fo.Rows([1, 1], [[1j, 0], [1, 2]])})
    assert (params["gain"], params["W"].tolist()) == (2 + 1.5j, [[1j, -1], [1 + 1j, 2]])


@pytest.mark.parametrize(
    ("g", "kind", "message"),
    [
        (np.ones((3, 2)), ValueError, "has shape (3, 2) but its parameter has shape (3,)"),
        ([1, 1, complex(0, np.inf)], FloatingPointError, "NaN or infinite"),
        ("text", TypeError, "the gradient has dtype"),
    ],
)
def test_bad_gradients_are_refused(g, kind, message):
    z = np.ones(3, complex)
    with refused(kind, message, z):
        fo.SGD(z).step(g)


def test_a_parameter_cannot_turn_into_its_pairs_or_back():
    for built, other in [
        (np.ones(3, complex), np.ones((3, 2))),
        (np.ones((3, 2)), np.ones(3, "D")),
    ]:
        opt = fo.SGD(params := [built])
        params[0] = other
        with refused(TypeError, "parameter '0' has dtype", params):
            opt.step([np.ones_like(built)])


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (fo.Adafactor, {}, "adafactor"),
        (fo.Muon, {}, "muon"),
        (fo.SGD, {"bounds": (0, 1)}, "bounds"),
    ],
)
def test_what_has_no_meaning_for_them_is_refused(cls, options, message):
    with pytest.raises(TypeError, match=f"'z' is complex, and .*{message}"):
        cls({"z": np.ones((2, 2), complex)}, **options)
