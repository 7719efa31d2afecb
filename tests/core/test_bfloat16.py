"""Narrow state, gradients and weights. test_stochastic_rounding.py has the statistics."""

import numpy as np
import pytest
from array_cases import as_unsigned, assert_same_bits, bfloat16, widened
from observing import run_python
from optimizer_table import VARIANTS, each_class, each_of, each_precision, each_variant, slots_of

import fastoptim as fo

LARGEST = float(np.uint16(0x7F7F).view(bfloat16))


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def state_of(opt):
    return list(slots_of(opt.state_dict()["state"]["p"]).values())


def stored_as_state(values):
    """The velocity of SGD starts as the first gradient."""
    options = {"momentum": 0.5, "state_dtype": "bfloat16", "nonfinite": "propagate"}
    opt = fo.SGD({"p": np.zeros_like(values)}, **options)
    opt.step({"p": values})
    return widened(state_of(opt)[0])


def stored_as_weights(values):
    p = np.zeros(values.shape, bfloat16)
    fo.SGD(p, lr=1, maximize=True, nonfinite="propagate").step(values)
    return widened(p)


each_store = pytest.mark.parametrize(
    ("store", "dtype"),
    [(stored_as_state, np.float32), (stored_as_state, np.float64), (stored_as_weights, np.float32)],
)


@each_precision
@pytest.mark.parametrize("narrow", [np.float16, bfloat16])
@np.errstate(invalid="ignore")
def test_every_narrow_gradient_is_read_exactly(isa, dtype, narrow):
    g = every_value(narrow)
    p = np.zeros(g.shape, dtype)
    fo.kernels.sgd(p, g, lr=1, maximize=True, nonfinite="propagate")
    expected = widened(g)
    expected[abs(expected) < np.finfo(np.float32).tiny] = 0
    np.testing.assert_array_equal(p, expected)


@each_store
@np.errstate(invalid="ignore")
def test_values_that_fit_are_kept_infinity_and_nan_included(isa, store, dtype):
    values = every_value(bfloat16).astype(dtype)
    values = values[~(abs(values) < np.finfo(np.float32).tiny)]
    np.testing.assert_array_equal(store(values), values)


@each_store
@np.errstate(invalid="ignore")
def test_nan_stays_nan_whatever_its_payload(isa, store, dtype):
    payloads = np.array([0x7F800001, 0x7F80FFFF, 0x7FFFFFFF, 0xFFFFFFFF, 0xFFFF8000], np.uint32)
    assert np.isnan(store(np.tile(payloads.view(np.float32), 100).astype(dtype))).all()


@each_store
def test_finite_never_becomes_infinite(isa, store, dtype):
    top = np.arange(0x7F7E0000, 0x7F800000, dtype=np.uint32).view(np.float32).astype(dtype)
    top = np.append(top, np.finfo(dtype).max)
    for sign in (1, -1):
        stored = sign * store(sign * top)
        assert stored.max() == LARGEST
        assert (stored[top >= LARGEST] == LARGEST).all()


@each_store
def test_rounding_is_unbiased_at_any_size_and_sign(store, dtype):
    rng = np.random.default_rng(0)
    for sign in (1, -1):
        values = (sign * 10 ** rng.uniform(-37, 38, 2**16)).astype(dtype)
        error = (store(values) - values) / 2.0 ** (np.frexp(values)[1] - 8)
        assert abs(error).max() < 1
        assert abs(error.mean()) < 5 * error.std() / np.sqrt(error.size)


@each_of(VARIANTS, lambda v: "z" not in v.slots)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
def test_narrow_step_is_the_full_step_then_rounded(variant, dtype):
    rng = np.random.default_rng(0)
    p = rng.normal(size=50).astype(dtype)
    full = np.float64 if dtype == np.float64 else np.float32
    opt = variant.build({"p": p}, lr=0.1, state_dtype="bfloat16")
    for t in range(1, 8):
        g = rng.normal(size=50).astype(dtype)
        exact = [p.astype(full), *(widened(array).astype(full) for array in state_of(opt))]
        variant.apply(variant.kernel, exact[0], g, exact[1:], step=t, lr=0.1)
        opt.step({"p": g})
        for stored, values in zip([p, *state_of(opt)], exact, strict=True):
            if stored.itemsize > 2:
                assert_same_bits(stored, values)
            else:
                toward_zero = as_unsigned(values.astype(np.float32)) >> 16
                assert (as_unsigned(stored) - toward_zero <= 1).all()


def test_second_moment_decays_where_rounding_to_nearest_stalls():
    p = np.zeros(4096, np.float32)
    opt = fo.Adam({"p": p}, state_dtype="bfloat16")
    opt.step({"p": p + np.sqrt(1000)})
    nearest, zero = np.ones(1, bfloat16), {"p": np.zeros_like(p)}
    for _ in range(2000):
        opt.step(zero)
        nearest = (widened(nearest) * 0.999).astype(bfloat16)
    assert widened(state_of(opt)[1]).mean() == pytest.approx(0.999**2000, rel=0.01)
    assert nearest == 1


@each_variant
def test_narrow_state_takes_no_wild_step_under_a_steady_gradient(variant):
    """A centered variance is then a small difference of two rounded numbers."""
    grads = 1 + 0.1 * np.random.default_rng(0).standard_normal((500, 128), np.float32)
    largest = []
    for state_dtype in (None, "bfloat16"):
        p, path = np.zeros(128, np.float32), np.zeros((501, 128), np.float32)
        opt = variant.build(p, state_dtype=state_dtype)
        for g, row in zip(grads, path[1:], strict=True):
            opt.step(g)
            row[...] = p
        largest.append(abs(np.diff(path, axis=0)).max())
    assert largest[1] < 2 * largest[0]


def test_small_updates_add_up_where_rounding_to_nearest_stalls():
    p, nearest = np.ones(4096, bfloat16), np.ones(1, bfloat16)
    opt, g = fo.SGD(p, lr=1e-4), np.ones_like(p)
    for _ in range(2000):
        opt.step(g)
        nearest = (widened(nearest) - 1e-4).astype(bfloat16)
    assert widened(p).mean() == pytest.approx(0.8, abs=0.002)
    assert nearest == 1


@each_class
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "itemsize"),
    [(np.float32, None, 4), (np.float32, "bfloat16", 2), (bfloat16, None, 4)],
)
def test_state_is_narrow_only_on_request(variant, dtype, state_dtype, itemsize):
    opt = variant.build({"p": np.ones(3, dtype)}, state_dtype=state_dtype)
    always_full = {4, 8} if "z" in variant.slots else {4} if variant.cls is fo.FTRL else set()
    assert {array.itemsize for array in state_of(opt)} == {itemsize} | always_full


def test_average_of_bfloat16_weights_is_that_of_the_stored_values():
    rng = np.random.default_rng(0)
    p = rng.normal(size=50).astype(bfloat16)
    opt, history = fo.SGD({"p": p}, lr=0.01, ema=0.9), []
    for _ in range(20):
        opt.step({"p": rng.normal(size=50)})
        history.append(widened(p))
    expected = np.average(history, axis=0, weights=0.9 ** np.arange(20)[::-1])
    np.testing.assert_allclose(opt.state_dict()["state"]["p"]["average"], expected, atol=1e-6)


@each_class
def test_resumed_run_has_the_same_bits(variant, tmp_path):
    grads = np.random.default_rng(0).normal(size=(12, 50)).astype(bfloat16)

    def run(names, steps, resume=False, seed=7):
        params = {name: np.ones(50, bfloat16 if name == "narrow" else np.float32) for name in names}
        opt = variant.build(params, lr=0.01, state_dtype="bfloat16", seed=seed)
        if resume:
            opt.load(tmp_path / "run.npz")
        for g in steps:
            opt.step(dict.fromkeys(names, g))
        opt.save(tmp_path / "run.npz")
        return params, opt.state_dict()

    unbroken = run(["narrow", "full"], grads)
    other_seed = run(["narrow", "full"], grads, seed=8)[0]
    assert any((other_seed[name] != p).any() for name, p in unbroken[0].items())
    run(["narrow", "full"], grads[:5])
    assert_same_bits(run(["full", "narrow"], grads[5:], resume=True), unbroken)


def test_another_process_without_ml_dtypes_rounds_alike():
    code = """
import numpy as np, fastoptim as fo
opt = fo.Adam({"p": np.ones(99, np.float32)}, state_dtype="bfloat16")
opt.step({"p": np.arange(99.0)})
result = opt.state_dict()["state"]["p"]["v"].tobytes().hex()
"""
    exec(code, here := {})
    script = f"import sys; sys.modules['ml_dtypes'] = None\n{code}\nprint(result)"
    assert run_python(script) == here["result"]
