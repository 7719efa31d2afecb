"""`Outer` and sums of gradients, against the product that NumPy stores."""

import functools

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, assert_same_bits, assert_sentinels_intact, bfloat16
from observing import refused
from optimizer_table import each_elementwise_class, each_precision

import fastoptim as fo
from fastoptim._core import runtime


def whole_numbers(rng, *shape, dtype=np.float32):
    """Their products are exact, so every order of summation gives the same bits."""
    return rng.integers(-4, 5, shape).astype(dtype)


def as_stepped(gradient, shape, dtype=np.float32, layout="C", **options):
    """The gradient as the rule receives it, and its norm."""
    p = MATRIX_LAYOUTS[layout].place(np.zeros(shape, dtype))
    opt = fo.SGD(p, lr=1, maximize=True, **options)
    opt.step(gradient)
    result = p.copy()
    assert_sentinels_intact(p)
    return result, opt.grad_norm


SIZES = [  # batch, m, n
    (1, 1, 1),
    (0, 3, 4),
    (3, 0, 4),
    (3, 4, 0),
    (5, 200, 1),
    (5, 1, 200),
    (7, 97, 10),
    (9, 13, 127),
    (33, 55, 129),
    (2, 14, 4200),
    (130, 50, 570),
    (257, 49, 300),
    (600, 800, 47),
    (300, 10, 200),
    (300, 23, 128),
    (40, 600, 10),
    (3, 16, 300),
    (20, 100, 272),
    (1300, 100, 1),
    (9000, 3, 7),
    (700, 330, 3),
    (3, 700, 60),
    (2, 500, 270),
    (3, 14_000, 10),
    (5, 250, 201),
    (30, 1500, 20),
    (600, 3, 1),
    (600, 13, 1),
]


@each_precision
@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
def test_any_shape_and_layout_gives_the_product(isa, dtype, layout):
    rng = np.random.default_rng(0)
    for batch, m, n in SIZES:
        a, b = whole_numbers(rng, batch, m, dtype=dtype), whole_numbers(rng, batch, n, dtype=dtype)
        product = a.T @ b
        for of_factors in MATRIX_LAYOUTS.values():
            factors = of_factors.place(a), of_factors.place(b)
            outer = fo.Outer(*factors, copy=False)
            found, norm = as_stepped(outer, (m, n), dtype, layout, clip_norm=np.inf)
            assert np.array_equal(found, product), (batch, m, n, of_factors)
            assert norm == pytest.approx(np.linalg.norm(product.astype(float)), rel=1e-13)
            if layout == "C":
                assert np.array_equal(fo.Outer(*factors), product), (batch, m, n, of_factors)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64, np.int8, ">f4", np.longdouble])
def test_factors_of_any_dtype_and_rank(dtype):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, 2, 3, 20), whole_numbers(rng, 2, 3, 140)
    expected = np.einsum("ijm,ijn->mn", a, b)
    for outer in (fo.Outer(a.astype(dtype), b), fo.Outer(a.tolist(), b.astype(dtype))):
        np.testing.assert_array_equal(np.asarray(outer), expected)
        for weights in (np.float32, np.float64):
            np.testing.assert_array_equal(as_stepped(outer, (20, 140), weights)[0], expected)
    vectors = fo.Outer(a[0, 0].astype(dtype), np.broadcast_to(2, 140))
    np.testing.assert_array_equal(as_stepped(vectors, (20, 140))[0], np.outer(a[0, 0], [2] * 140))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(("batch", "m", "n"), [(900, 20, 3), (3, 300, 500), (40, 100, 300)])
def test_the_weights_dtype_does_not_change_the_product(copy, batch, m, n):
    rng = np.random.default_rng(0)
    outer = fo.Outer(*(rng.normal(size=(batch, k)).astype(np.float32) for k in (m, n)), copy=copy)
    narrow, wide = (as_stepped(outer, (m, n), dtype)[0] for dtype in (np.float32, np.float64))
    np.testing.assert_array_equal(wide, narrow)
    # A float64 term keeps all of its digits.
    found, _ = as_stepped(0 * outer + np.full((m, n), 0.1), (m, n), np.float64)
    np.testing.assert_array_equal(found, 0.1)


@each_elementwise_class
@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize("storage", [(np.float32, None), (bfloat16, "bfloat16"), (float, None)])
def test_a_step_has_the_bits_of_the_dense_one(variant, layout, storage):
    def trained(form):
        rng = np.random.default_rng(0)
        shapes = {"wide": (19, 150), "narrow": (70, 9)}
        params = {k: rng.normal(size=s).astype(storage[0]) for k, s in shapes.items()}
        params = {k: MATRIX_LAYOUTS[layout].place(p) for k, p in params.items()}
        stages = {"clip_norm": 100.0, "clip_value": 1.0, "ema": 0.9, "weight_decay": 0.1}
        opt = variant.build(params, lr=0.1, state_dtype=storage[1], **stages)
        for _ in range(3):
            grads = {k: [whole_numbers(rng, 4, side) for side in s] for k, s in shapes.items()}
            opt.step({k: form(fo.Outer(*factors)) for k, factors in grads.items()}, 0.5)
        return params, opt.state_dict()

    assert_same_bits(trained(lambda outer: outer), trained(np.asarray))


@each_precision
@pytest.mark.parametrize(
    ("batch", "m", "n"), [(8, 500, 700), (300, 130, 300), (9000, 100, 3), (3001, 301, 1)]
)
def test_bits_are_the_same_on_any_threads_and_with_any_fused_product(
    restore_runtime, dtype, batch, m, n
):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(batch, m)).astype(dtype), rng.normal(size=(batch, n)).astype(dtype)
    exact, first = a.T.astype(np.longdouble) @ b, {}
    for isa in fo.info()["available_isas"]:
        runtime.set_isa(isa)
        for threads, layout in [(1, "C"), (2, "C"), (5, "C"), (3, "Fortran")]:
            fo.set_num_threads(threads)
            factors = map(MATRIX_LAYOUTS[layout].place, (a, b))
            found, _ = as_stepped(fo.Outer(*factors, copy=threads < 3), (m, n), dtype, layout)
            assert_same_bits(found, first.setdefault(isa == "sse2", found))
        assert (abs(found - exact) <= 4 * np.finfo(dtype).eps * (abs(a).T @ abs(b))).all()


@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize(("m", "n"), [(300, 600), (100, 7), (9, 4200)])
@pytest.mark.parametrize("batch", [0, 20], ids=["short batch", "long batch"])
def test_sums_of_products_rows_and_arrays(threads, layout, m, n, batch):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, 3 + batch, m), whole_numbers(rng, 3 + batch, n)
    one, two = fo.Outer(a[:1], b[:1]), fo.Outer(a[1:], b[1:])
    rows = fo.Rows(rng.integers(m, size=(4, 30)), whole_numbers(rng, 4, 30, n, dtype=np.float16))
    dense = MATRIX_LAYOUTS[layout].place(whole_numbers(rng, m, n, dtype=np.float64))
    spread = np.zeros((m, n))
    np.add.at(spread, rows.ids, rows.values)
    x, y = a[:1].T @ b[:1], a[1:].T @ b[1:]
    for gradient, expected in [
        (one + two, x + y),
        (one + rows, x + spread),
        (two + rows, y + spread),
        (dense + one, dense + x),
        (rows + dense, spread + dense),
        (dense + rows, spread + dense),
        (sum([rows, one, dense, rows, two + dense]), x + y + 2 * spread + 2 * dense),
    ]:
        np.testing.assert_array_equal(np.asarray(gradient), expected)
        for of_weights in ("C", "Fortran"):
            found, norm = as_stepped(gradient, (m, n), layout=of_weights, nonfinite="skip")
            np.testing.assert_array_equal(found, expected)
            assert norm == pytest.approx(np.linalg.norm(expected.astype(float)), rel=1e-13)


def test_rows_plus_rows_stay_sparse():
    p = np.ones((4, 2))
    fo.SGD(p, lr=1, weight_decay=1).step(fo.Rows([0], [[1, 2]]) + fo.Rows([[2, 0]], [[[1, 1]] * 2]))
    np.testing.assert_array_equal(p, [[-2, -3], [1, 1], [-1, -1], [1, 1]])


def test_rows_are_not_truncated_to_fit_an_integer_array():
    total = np.zeros((4, 2), int)
    with refused(TypeError, "the gradient has dtype float64 but is added in place to int64"):
        total += fo.Rows([1], [[0.5, 0.5]])
    assert not total.any()


def test_adding_in_place_writes_the_array():
    g = view = np.ones((2, 2))
    g += fo.Outer([1, 2], [1, 10])
    g += fo.Rows([1, 1], [[1, 0], [1, 0]])
    assert g is view
    np.testing.assert_array_equal(g, [[2, 11], [5, 21]])


@each_precision
@pytest.mark.parametrize("batch", [2, 100], ids=["from the factors' Gram matrices", "from tiles"])
@pytest.mark.parametrize("left", [1, 1e-2, 1e-4, 1e-6])
def test_norm_is_accurate_when_terms_cancel(dtype, batch, left):
    rng = np.random.default_rng(0)
    x, d, noise = rng.normal(size=(3, batch, 300))
    a, b = np.r_[x, x].astype(dtype), np.r_[d, left * noise - d].astype(dtype)
    exact = a.T.astype(np.longdouble) @ b
    found, norm = as_stepped(fo.Outer(a, b, copy=False), (300, 300), dtype, clip_norm=1e-9)
    tolerance = 1e-5 if dtype == np.float32 else 1e-9
    assert norm == pytest.approx(float(np.sqrt(np.sum(exact**2))), rel=tolerance)
    assert np.linalg.norm(found.astype(float)) == pytest.approx(1e-9, rel=tolerance)


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e25), (float, 1e120), (float, 1e-120)])
def test_clipping_a_product_at_the_ends_of_the_range(dtype, size):
    factor = np.full((1, 200), size, dtype)
    found, norm = as_stepped(
        fo.Outer(factor, factor), (200, 200), dtype, clip_norm=1e-250 if size < 1 else 1
    )
    assert norm == pytest.approx(200 * float(factor[0, 0]) ** 2, rel=1e-12, abs=0)
    np.testing.assert_allclose(found, (1e-250 if size < 1 else 1) / 200, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"clip_norm": np.inf}, {"state_dtype": "bfloat16"}])
@pytest.mark.parametrize("term", ["a", "b", "rows", "dense"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e25])
def test_a_bad_term_is_found_before_any_write(threads, options, term, value):
    params = {"first": np.ones(3), "W": np.ones((400, 300), np.float32)}
    shapes = {"a": (2, 400), "b": (2, 300), "rows": (1, 300), "dense": (400, 300)}
    x = {k: np.ones(shape, np.float32) for k, shape in shapes.items()}
    x[term][-1, -1] = value
    gradient = fo.Outer(x["a"], x["b"])
    if term in ("rows", "dense"):
        gradient = gradient + fo.Rows([7], x["rows"]) + x["dense"]
    opt = fo.Adam(params, **options)
    with refused(FloatingPointError, "gradient 'W'", params, opt):
        opt.step({"first": np.ones(3), "W": gradient})


def test_a_large_product_of_a_long_batch(threads):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, 1030, 321), whole_numbers(rng, 1030, 330)
    assert np.array_equal(fo.Outer(a, b), a.T @ b)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("term", [0, np.ones((2, 2), np.float32)], ids=["alone", "plus an array"])
def test_a_long_batch_whose_float32_product_overflows_is_clipped(copy, term):
    factor = np.full((100, 2), 1e25, np.float32)
    found, norm = as_stepped(fo.Outer(factor, factor, copy=copy) + term, (2, 2), clip_norm=1)
    assert norm == pytest.approx(2e52, rel=1e-6)
    np.testing.assert_allclose(found, 0.5, rtol=1e-6)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("batch", [(1,), (700,), (3, 5)])
def test_the_gradient_of_a_vector(copy, batch):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, *batch, 37), whole_numbers(rng, *batch)
    outer, expected = fo.Outer(a, b, copy=copy), np.tensordot(b, a, len(batch))
    total = outer + fo.Outer(a.astype(int), b) + fo.Rows([0], [5])
    fo.SGD(p := list(np.zeros((2, 37))), lr=1, maximize=True).step([outer, total])
    np.testing.assert_array_equal(p, [expected, 2 * expected + 5 * np.eye(37)[0]])


def test_large_factors_whose_product_is_small_pass():
    a, b = np.float32([[1e20], [1e-20]]), np.float32([[1e-20], [1e20]])
    fo.Adam(p := np.zeros((1, 1), np.float32), lr=1).step(fo.Outer(a, b))
    np.testing.assert_allclose(p, -1, rtol=1e-6)


X, D = np.ones((5, 3)), np.ones((5, 4))
borrowed = functools.partial(fo.Outer, copy=False)


@pytest.mark.parametrize(
    ("gradient", "kind", "message"),
    [
        (lambda p: fo.Outer(D, X), ValueError, "'W' has shape (4, 3) but its parameter has"),
        (lambda p: fo.Outer(X, D[1:]), ValueError, "'W' has factors of shapes (5, 3) and (4, 4)"),
        (lambda p: fo.Outer(X, D[0]), ValueError, "'W' has factors of shapes"),
        (lambda p: fo.Outer(1.0, 2.0), ValueError, "'W' has factors of shapes"),
        (lambda p: fo.Outer(X * 1j, D), TypeError, "'W' has dtype complex128"),
        (lambda p: fo.Outer(None, D), TypeError, "'W' is a NoneType"),
        (lambda p: fo.Outer(fo.Outer(X, D), D), TypeError, "'W' has a term or factor that is not"),
        (lambda p: borrowed(X, D) + borrowed(D, X), ValueError, "'W' adds products of different"),
        (lambda p: fo.Outer(X, D) + fo.Outer(D, X), ValueError, "'W' adds gradients of shapes"),
        (lambda p: borrowed(X, D) + np.ones(4), ValueError, "'W' has shape (4,)"),
        (lambda p: fo.Outer(X, D) + np.ones(4), ValueError, "'W' adds gradients of shapes"),
        (lambda p: fo.Outer(X, D) + fo.Rows([3], D[:1]), IndexError, "'W' has row id 3"),
        (lambda p: fo.Outer(X, D) + fo.Rows([0], X[:1]), ValueError, "'W' has values of shape"),
        (lambda p: fo.Rows([-1], D[:1]) + np.ones((3, 4)), IndexError, "row id -1"),
        (
            lambda p: fo.Outer(*(np.broadcast_to(1.0, (2**57, n)) for n in (3, 4))),
            MemoryError,
            "no memory",
        ),
        (lambda p: borrowed(X[:3], p["W"]), ValueError, "a factor of gradient 'W'"),
        (lambda p: borrowed(X[0], p["b"][::-1]), ValueError, "a factor of gradient 'W'"),
        (lambda p: fo.Outer(X, D) + borrowed(X[0], p["b"]), ValueError, "a factor of gradient"),
    ],
)
def test_refusals(gradient, kind, message):
    params = {"W": np.ones((3, 4)), "b": np.ones(4)}
    opt = fo.Adam(params)
    with refused(kind, message, params, opt):
        opt.step({"W": gradient(params), "b": np.ones(4)})
    opt.step({"W": fo.Outer(X, D), "b": np.ones(4)})


def test_the_kernels_and_the_reference_take_it():
    for module in (fo.kernels, fo.reference):
        module.sgd(p := np.zeros((3, 4)), fo.Outer(X, D), lr=1)
        np.testing.assert_array_equal(p, -5)
