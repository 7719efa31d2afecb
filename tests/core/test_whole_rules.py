"""The rules that need whole rows or tensors, and schedule-free AdamW, against the reference."""

import io

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, assert_same_bits, assert_sentinels_intact, bfloat16, widened
from observing import bits, refused
from optimizer_table import FULLEST, VARIANTS, each_of, each_precision, slots_of
from reference_optimizer import ReferenceOptimizer, ReferenceParameter, assert_close

import fastoptim as fo

each_variant = each_of(VARIANTS, lambda v: not v.is_elementwise)
each_class = each_of(FULLEST, lambda v: not v.is_elementwise)


def follows_the_reference(variant, params, gradient, steps=3, **stages):
    opt = variant.build(params, lr=0.01, clip_norm=30, **stages)
    expected = {k: ReferenceParameter(variant, p, 0.01, **stages) for k, p in params.items()}
    model = ReferenceOptimizer(expected, clip_norm=30)
    for _ in range(steps):
        grads = {name: gradient(p) for name, p in params.items()}
        opt.step(grads, 0.5)
        model.step(grads, 0.5)
    model.assert_matches(opt, params)


@each_variant
@each_precision
def test_every_rank(variant, dtype, isa):
    rng = np.random.default_rng(0)
    shapes = [(), (1,), (37,), (1, 1), (1, 9), (9, 1), (19, 35), (35, 19), (3, 5, 18), (2, 1, 3, 4)]
    shapes += [(37, 1), (3, 37, 1), (0,), (0, 3), (3, 0)]
    params = {str(shape): np.asarray(rng.normal(size=shape), dtype) for shape in shapes}
    follows_the_reference(variant, params, lambda p: rng.normal(size=p.shape))


@each_class
@pytest.mark.parametrize("layout", MATRIX_LAYOUTS.values(), ids=MATRIX_LAYOUTS)
@pytest.mark.parametrize("outer", [False, True])
def test_layouts_and_outer_over_several_tasks(variant, layout, outer, restore_runtime):
    fo.set_num_threads(3)
    rng = np.random.default_rng(0)
    shapes = {"wide": (21, 2100), "tall": (1500, 45), "column": (34_001, 1)}
    params = {name: layout.place(rng.normal(size=shape)) for name, shape in shapes.items()}

    def gradient(p):
        if outer:
            return fo.Outer(*(rng.normal(size=(50, side)) for side in p.shape))
        return np.asfortranarray(rng.normal(size=p.shape), np.float32)

    stages = {"clip_value": 0.1, "maximize": True, "ema": 0.9, "bounds": (-2, None)}
    follows_the_reference(variant, params, gradient, steps=2, **stages)
    for p in params.values():
        assert_sentinels_intact(p)


@each_variant
@each_precision
def test_kernel_has_the_bits_of_the_class(variant, dtype):
    rng = np.random.default_rng(0)
    for shape in (7, (5, 7), (2, 5, 7)):
        p = rng.normal(size=shape).astype(dtype)
        q, state, opt = p.copy(), variant.initial_state(p), variant.build(p, bounds=(-1, 1))
        for t, g in enumerate(rng.normal(size=(3, *p.shape)), 1):
            opt.step(g)
            variant.apply(variant.kernel, q, g, state, step=t, bounds=(-1, 1))
        if variant.cls is fo.ScheduleFreeAdamW:  # The class keeps `z` less the weights.
            assert_close(p, q)
        else:
            assert_same_bits([q, *state], [p, *slots_of(opt.state_dict()["state"][""]).values()])


@each_class
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "tolerance"),
    [(np.float32, "bfloat16", 0.02), (np.float32, "int8", 0.15), (bfloat16, None, 0.15)],
)
def test_narrow_formats_follow_float32(variant, dtype, state_dtype, tolerance):
    rng = np.random.default_rng(0)
    start = [rng.normal(size=shape).astype(bfloat16) for shape in ((24, 70), 200)]
    full, narrow = ([p.astype(t) for p in start] for t in (np.float32, dtype))
    opts = variant.build(full, lr=0.1), variant.build(narrow, lr=0.1, state_dtype=state_dtype)
    for _ in range(20):
        grads = [widened(p) + rng.normal(size=p.shape) for p in start]
        for opt in opts:
            opt.step(grads)
    for first, p, q in zip(*(map(widened, run) for run in (start, full, narrow)), strict=True):
        assert np.linalg.norm(q - p) < tolerance * np.linalg.norm(p - first)


def with_singular_values(rng, shape, values):
    u, v = (np.linalg.qr(rng.normal(size=(side, len(values))))[0] for side in shape)
    return u * values @ v.T


SPECTRA = {
    "flat": lambda n: np.linspace(1, 2, n),
    "rank one": lambda n: np.ones(1),
    "condition 1e6": lambda n: np.geomspace(1, 1e-6, n),
    "one large": lambda n: np.r_[1, np.full(n - 1, 1e-3)],
    "tiny": lambda n: np.linspace(1e-9, 2e-9, n),
    "huge": lambda n: np.linspace(1e12, 2e12, n),
    "zero": lambda n: np.zeros(n),
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(96, 96), (50, 260), (260, 50)], ids=str)
def test_muon_in_float32_is_within_1e_4_of_the_update(isa, shape, spectrum):
    g = with_singular_values(np.random.default_rng(0), shape, SPECTRA[spectrum](min(shape)))
    p, exact = np.zeros(shape, np.float32), np.zeros(shape)
    fo.Muon(p, lr=1).step(g.astype(np.float32))
    fo.reference.muon(exact, g.astype(np.float32), np.zeros(shape), lr=1)
    assert np.linalg.norm(p - exact) <= 1e-4 * np.linalg.norm(exact)


def test_muon_applies_its_polynomial_to_the_singular_values():
    g = np.random.default_rng(0).normal(size=(12, 5))
    u, s, vt = np.linalg.svd(g / np.linalg.norm(g), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    p = np.zeros_like(g)
    fo.Muon(p, lr=1).step(g)
    assert_close(p, -np.sqrt(12 / 5) * u * s @ vt)


def test_muon_gives_adamw_all_but_the_matrices_that_are_left_to_it():
    rng = np.random.default_rng(0)
    shapes = {"table": (9, 4), "bias": (4,), "filters": (2, 3, 3), "gain": ()}
    params, alone = ({k: np.ones(shape) for k, shape in shapes.items()} for _ in range(2))
    own = {"lr": 0.3, "weight_decay": 0}
    opt = fo.Muon(params, 0.02, adamw_eps=0.1, groups=[fo.Group("table", adamw=True, **own)])
    twin = fo.AdamW(alone, 0.02, eps=0.1, weight_decay=0.1, groups=[fo.Group("table", **own)])
    for _ in range(3):
        grads = {k: rng.normal(size=shape) for k, shape in shapes.items()}
        grads["table"] = fo.Rows([1, 5], grads["table"][:2])
        opt.step(grads)
        twin.step(grads)
    assert_same_bits(params, alone)


def test_rowwise_adagrad_sums_the_mean_square_of_each_row():
    p = np.zeros((3, 2))
    opt = fo.Adagrad(p, lr=1, rowwise=True)
    opt.step(fo.Rows([2, 2], [[1.0, 3.0], [0.0, 4.0]]))
    assert opt.state_dict()["state"][""]["s"].tolist() == [0, 0, 25]
    np.testing.assert_allclose(p, [[0, 0], [0, 0], [-0.2, -1.4]])


def test_schedule_free_evaluates_the_mean_of_its_iterates():
    p = np.ones(3)
    opt, iterates = fo.ScheduleFreeAdamW(p, lr=0.1), []
    for g in np.random.default_rng(0).normal(size=(20, 3)):
        opt.step(g)
        iterates.append(p + opt.state_dict()["state"][""]["z_offset"])
    before = bits([p, opt])
    with opt.averaged():
        assert_close(p, np.mean(iterates, 0))
        for action in (lambda: opt.step(g), lambda: opt.save(io.BytesIO())):
            with refused(RuntimeError, "inside `with optimizer.averaged():`", p):
                action()
        snapshot = opt.state_dict()
    assert bits([p, opt]) == bits([p, snapshot]) == before


def test_schedule_free_starts_from_the_weights_of_its_first_step():
    p, q = np.zeros(3), np.full(3, 5.0)
    opt, twin = fo.ScheduleFreeAdamW(p), fo.ScheduleFreeAdamW(q)
    p[...] = 5
    with opt.averaged():
        assert (p == 5).all()
    for run in (opt, twin):
        run.step(np.ones(3))
    assert bits([p, opt]) == bits([q, twin])


def test_schedule_free_goes_on_from_weights_that_were_loaded_alone(tmp_path):
    fo.SGD(np.full(3, 5.0)).save(tmp_path / "weights")
    p = np.zeros(3)
    opt = fo.ScheduleFreeAdamW(p)
    opt.step(np.ones(3))
    opt.load(tmp_path / "weights", strict=False)
    opt.step(np.zeros(3))
    with opt.averaged():
        assert (p == 5).all()


def test_schedule_free_kernel_needs_its_scalars():
    p, g, v, z = np.ones((4, 3))
    with refused(TypeError, "needs weight_sum", p):
        fo.kernels.schedulefreeadamw(p, g, v, z, np.zeros(()), None, step=1)
