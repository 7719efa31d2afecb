"""State in blocks of 8-bit codes, read here as docs/internals/formats.md describes it."""

import io
import itertools
import math

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, Layout, assert_same_bits, bfloat16, widened
from observing import traced_memory
from optimizer_table import each_class, each_variant, slots_of

import fastoptim as fo
from fastoptim._state.narrow import converted

SHAPES = [(), (0,), (3, 0), (5,), (200,), (50, 3), (7, 33), (3, 130), (4, 5, 13), (2, 1500)]
FORMATS = [None, "bfloat16", "int8"]
CHANGES = list(itertools.permutations(FORMATS, 2))


def block_of_each_element(shape):
    size = math.prod(shape)
    width = size // shape[0] if size and shape else 1
    segment = width * max(1, 64 // width)
    which, place = np.divmod(np.arange(size), segment)
    return which * math.ceil(segment / 64) + place // 64


def decoded(array, shape):
    """The values as float64, and the distance between codes as a share of a power of two."""
    size = math.prod(shape)
    code = array[:size].view(np.uint8).astype(np.uint16)
    header = array[size:].copy().view(np.uint16)[block_of_each_element(shape)]
    signed, shift = header & 8 != 0, header & 7
    level, top = np.where(signed, code & 127, code), np.where(signed, 125, 253)
    values = widened(np.where(level > 0, (header & 0x7FE0) + (level << shift), np.uint16(0)))
    values = np.select([level == top + 1, level == top + 2], [np.inf, np.nan], values)
    return np.where(level < code, -values, values).reshape(shape), 2.0 ** shift.reshape(shape) / 128


def state_of(opt, shape):
    arrays = slots_of(opt.state_dict()["state"]["p"]).values()
    return [decoded(a, shape)[0] if a.dtype == np.int8 else widened(a) for a in arrays]


def stored(values, seed=0):
    """The velocity of SGD starts as the first gradient."""
    values = np.asarray(values, np.float32)
    options = {"momentum": 0.5, "state_dtype": "int8", "nonfinite": "propagate", "seed": seed}
    opt = fo.SGD({"p": np.zeros_like(values)}, **options)
    opt.step({"p": values})
    return decoded(*slots_of(opt.state_dict()["state"]["p"]).values(), values.shape)


def moves(build, grads):
    """Each step's change of each weight, with float32 state and with int8."""
    results = []
    for state_dtype in (None, "int8"):
        p, rows = np.zeros(np.shape(grads[0]), np.float32), []
        opt = build(p, state_dtype=state_dtype)
        for g in grads:
            p[...] = 0
            opt.step(g)
            rows.append(p.copy())
        results.append(np.array(rows, np.float64))
    return results


def noisy(steps, *shape):
    return 0.5 + np.random.default_rng(0).standard_normal((steps, *shape), np.float32)


# The code


@pytest.mark.parametrize("shape", [(10**4,), (100, 100), (500, 3), (300, 22), (99, 33), (99, 65)])
def test_adam_takes_at_most_2_2_bytes_a_weight(shape):
    state = fo.Adam({"p": np.ones(shape, np.float32)}, state_dtype="int8").state_dict()["state"]
    assert sum(a.nbytes for a in slots_of(state["p"]).values()) <= 2.2 * math.prod(shape)


@pytest.mark.parametrize(("signs", "binades"), [([1], 62), ([1, -1], 30)])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_in_range_becomes_a_neighbouring_code(isa, shape, signs, binades):
    rng = np.random.default_rng(0)
    for span, scale in itertools.product([0.1, 3, binades], [2e-38, 1, 1e19]):
        values = scale * 2 ** rng.uniform(0, span, shape) * rng.choice([0, *signs * 9], shape)
        values = np.asarray(values, np.float32)
        result, spacing = stored(values)
        assert (abs(result - values) <= spacing * abs(values)).all()
        assert (spacing <= min(1 / 4, max(span, 0.7) / 32)).all()


def test_below_the_range_a_size_is_raised_and_a_signed_value_dropped(isa):
    assert stored([1, 1e-30, 0])[0].tolist() == [1, 2.0**-63, 0]
    assert stored([-1, 1e-30, -1e-30, 0])[0].tolist() == [-1, 0, 0, 0]


@pytest.mark.parametrize("other", [2, -2])
def test_nonfinite_values_stay_and_spare_their_neighbours(isa, other):
    for values in ([np.nan, np.inf, 1, 0, other], [-np.nan, -np.inf, 1, 0, other]):
        np.testing.assert_array_equal(stored(values * 30)[0], values * 30)
    largest = np.finfo(np.float32).max * np.sign(other)
    assert stored([largest] * 70)[0] == pytest.approx(largest, rel=0.13)


@pytest.mark.parametrize("value", [1.0001, 1.01, -1.12, 1.249])
def test_rounding_has_no_bias_and_no_pattern(value):
    values = np.tile(np.float32([1e-30, *[value] * 63]), 4096)
    chance = (abs(np.float32(value)) - 1) * 4
    ups = [(abs(stored(values, seed)[0].reshape(-1, 64)[:, 1:]) - 1) * 4 for seed in (0, 1)]
    assert np.isin(ups, [0, 1]).all()
    first, second = ((up - chance) / np.sqrt(chance * (1 - chance)) for up in ups)
    statistics = [first]
    if 0.01 < chance < 0.99:
        statistics += [first * second, first[1:] * first[:-1], first[:, 1:] * first[:, :-1]]
    assert all(abs(terms.sum()) < 5 * np.sqrt(terms.size) for terms in statistics)


# Training


@each_variant
def test_path_follows_float32(variant):
    full, narrow = (m.sum(0) for m in moves(variant.build, noisy(300, 128)))
    assert np.linalg.norm(narrow - full) < 0.08 * np.linalg.norm(full)


def test_slow_averages_and_long_sums_do_not_stall():
    """Each change is under a hundredth of the distance between codes."""
    start = np.tile(np.float32([1e-12, *[1] * 63]), 64)
    adam = fo.Adam({"p": 0 * start}, betas=(0.999, 0.999), state_dtype="int8")
    adagrad = fo.Adagrad({"p": 0 * start}, state_dtype="int8")
    adam.step({"p": start})
    adagrad.step({"p": start})
    for _ in range(1000):
        adam.step({"p": 0 * start})
        adagrad.step({"p": start / 1000**0.5})
    means = [s[start == 1].mean() for o in (adam, adagrad) for s in state_of(o, start.shape)]
    assert means == pytest.approx([0.001 * 0.999**1000] * 2 + [2], rel=0.04)


def spike_beside_tiny(grads):
    grads *= 1e-6
    grads[50, ::64] = 1e12


def dead_units(grads):
    for unit in range(0, 128, 4):
        grads[unit:, unit] = 0


def rare_features(grads):
    grads[:, 1:] *= np.random.default_rng(1).random(grads[:, 1:].shape) < 0.02


def every_scale(grads):
    grads *= np.random.default_rng(1).permutation(np.logspace(-12, 12, 128, dtype=np.float32))


def steady(grads):
    grads[...] = 1 + 0.1 * grads


@each_class
@pytest.mark.parametrize(
    "distort", [spike_beside_tiny, dead_units, rare_features, every_scale, steady]
)
def test_no_step_is_wild(variant, distort):
    distort(grads := noisy(400, 128))
    full, narrow = (abs(m).max(0) for m in moves(variant.build, grads))
    assert (narrow <= 4 * full).all()


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e12])
def test_adam_is_as_accurate_at_any_scale(scale):
    full, narrow = moves(lambda p, **o: fo.Adam(p, eps=1e-18, **o), scale * noisy(200, 128))
    assert np.linalg.norm(narrow - full) < 0.1 * np.linalg.norm(full)


def test_neighbours_of_a_spike_go_on_learning():
    grads = noisy(400, 64)
    grads[50, 0] = 1e8
    full, narrow = (m[100:, 1:].mean() for m in moves(fo.Adam, grads))
    assert narrow == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize("shape", [(3000,), (3000, 5), (3000, 40), (500, 3, 50)])
def test_rare_rows_follow_float32_and_others_stay(shape):
    rng = np.random.default_rng(0)
    tables = [np.zeros(shape, np.float32) for _ in range(2)]
    opts = [fo.Adam(t, state_dtype=s) for t, s in zip(tables, (None, "int8"), strict=True)]
    for _ in range(100):
        ids = 2 * (rng.zipf(1.3, 100) % (shape[0] // 2))
        rows = fo.Rows(ids, 0.5 + rng.standard_normal((100, *shape[1:]), np.float32))
        for opt in opts:
            opt.step(rows)
    full, narrow = tables
    assert not narrow[1::2].any()
    assert abs(narrow - full).max() < 0.1 * abs(full).max()
    assert np.linalg.norm(narrow - full) < 0.05 * np.linalg.norm(full)


@pytest.mark.parametrize("optimizer", [fo.Adam, fo.Adagrad, fo.RMSprop])
def test_overflow_is_refused_with_nothing_written(optimizer):
    p = np.ones((3, 70), np.float32)
    opt = optimizer({"p": p}, state_dtype="int8")
    opt.step({"p": p * 1e17})
    before, g = (p.copy(), opt.state_dict()), np.ones_like(p)
    g[2, 69] = 1e21
    with pytest.raises(FloatingPointError):
        opt.step({"p": g})
    assert_same_bits((p, opt.state_dict()), before)


# The same bits


def trained(p, grads, **options):
    opt = fo.Adam({"p": p}, state_dtype="int8", amsgrad=True, ema=0.9, **options)
    for g in grads:
        opt.step({"p": g})
    return p, opt.state_dict()


@pytest.mark.usefixtures("restore_runtime")
@pytest.mark.parametrize("shape", [(200_003,), (50_001, 5), (1501, 131), (3, 70_001)])
def test_threads_change_no_bit(shape):
    ids = np.random.default_rng(0).integers(shape[0], size=2 * shape[0])
    grads = [*noisy(2, *shape), fo.Rows(ids, noisy(len(ids), *shape[1:]))]
    results = []
    for threads in (1, 2, 5):
        fo.set_num_threads(threads)
        results.append(trained(np.ones(shape, np.float32), grads))
    assert_same_bits(results[1:], results[:-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
@pytest.mark.parametrize("shape", [(9000, 5), (301, 131), (2, 40_001), (2, 150, 250)])
def test_layout_changes_no_bit(shape, dtype):
    start, *grads = noisy(3, *shape).astype(dtype)
    expected = trained(start.copy(), grads)
    layouts = MATRIX_LAYOUTS.values() if len(shape) == 2 else [Layout((2, 0, 1), (1, -1, 1))]
    for layout in layouts:
        assert_same_bits(trained(layout.place(start), grads), expected)
        assert_same_bits(trained(start.copy(), map(layout.place, grads)), expected)


@pytest.mark.parametrize("width", [33, 64, 200])
def test_rows_that_own_their_blocks_step_as_dense_ones_do(width):
    grads, ids = noisy(3, 9, width), np.arange(9)[::-1]
    dense = trained(np.ones((9, width), np.float32), grads)[0]
    sparse = trained(np.ones((9, width), np.float32), [fo.Rows(ids, g[ids]) for g in grads])[0]
    assert_same_bits(sparse, dense)


@pytest.mark.parametrize("layout", ["C", "Fortran"])
@pytest.mark.parametrize(
    "shape", [(700, 1), (700, 3), (15_000, 9), (99, 33), (50, 130), (30, 4500)]
)
def test_outer_steps_as_its_product_does(shape, layout):
    rng = np.random.default_rng(0)  # Small integers make the product exact.
    grads = [fo.Outer(*(rng.integers(-9, 9, (4, n)).astype("f") for n in shape)) for _ in range(3)]
    expected = trained(np.ones(shape, np.float32), map(np.asarray, grads))
    assert_same_bits(trained(MATRIX_LAYOUTS[layout].place(np.ones(shape, "f")), grads), expected)


# Checkpoints


def run(variant, state_dtype, grads, saved=None):
    p = np.ones(grads.shape[1:], np.float32)
    opt = variant.build({"p": p}, state_dtype=state_dtype)
    if saved:
        opt.load(io.BytesIO(saved))
    for g in grads:
        opt.step({"p": g})
    opt.save(file := io.BytesIO())
    return p, opt, file.getvalue()


@each_class
def test_resumed_run_has_the_same_bits(variant):
    grads = noisy(12, 3, 70)
    p, opt, _ = run(variant, "int8", grads)
    q, resumed, _ = run(variant, "int8", grads[5:], run(variant, "int8", grads[:5])[2])
    assert_same_bits((q, resumed.state_dict()), (p, opt.state_dict()))


@pytest.mark.parametrize(("old", "new"), CHANGES)
@pytest.mark.parametrize("shape", SHAPES)
def test_checkpoint_loads_into_another_format(shape, old, new):
    source, *targets = (
        fo.Adam({"p": np.ones(shape, np.float32)}, state_dtype=s) for s in (old, new, new, old)
    )
    source.step({"p": np.asarray(noisy(1, *shape)[0])})
    source.save(file := io.BytesIO())
    targets[0].load(io.BytesIO(file.getvalue()))
    targets[1].load_state_dict(source.state_dict())
    assert_same_bits(targets[0].state_dict(), targets[1].state_dict())
    widens = FORMATS.index(new) < FORMATS.index(old)
    tolerance = 0 if widens else 2**-3 if new == "int8" else 2**-8
    np.testing.assert_allclose(state_of(targets[0], shape), state_of(source, shape), tolerance)
    if widens:
        targets[2].load_state_dict(targets[0].state_dict())
        np.testing.assert_array_equal(state_of(targets[2], shape), state_of(source, shape))


@each_class
@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_change_of_format_takes_no_wild_step(variant, old, new):
    """Under a steady gradient, rounded state can imply a variance below zero."""
    steady(grads := noisy(501, 128))
    steps = []
    for first, second in [(None, None), (old, new)]:
        before, _, saved = run(variant, first, grads[:-1])
        steps.append(abs(run(variant, second, grads[-1:], saved)[0] - before).max())
    assert steps[1] < 2 * steps[0]


@pytest.mark.parametrize("state_dtype", FORMATS)
def test_state_of_another_length_is_refused(state_dtype):
    saved = fo.Adam({"p": np.ones(65, np.float32)}, state_dtype="int8").state_dict()
    with pytest.raises(ValueError, match=r"parameter 'p' is for shape \(65,\)"):
        fo.Adam({"p": np.ones(64, np.float32)}, state_dtype=state_dtype).load_state_dict(saved)


def test_initial_value_is_encoded():
    opt = fo.Adagrad({"p": np.ones((3, 70))}, initial_accumulator_value=0.1, state_dtype=np.int8)
    assert state_of(opt, (3, 70))[0] == pytest.approx(0.1, rel=2**-8)


@pytest.mark.parametrize("shape", [(150_001,), (40_001, 5), (2_001, 70), (3, 70_001), (7, 0)])
@pytest.mark.parametrize("dtypes", [(None, "int8"), ("int8", "bfloat16")])
def test_a_load_that_converts_in_pieces_gives_what_one_piece_would(shape, dtypes):
    p = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    old, new = (fo.RMSprop(p, centered=True, state_dtype=dtype) for dtype in dtypes)
    old.step(p.copy())
    old.save(file := io.BytesIO())
    new.load(io.BytesIO(file.getvalue()))
    saved, found = (opt.state_dict()["state"][""] for opt in (old, new))
    for key, mean in ("mean", None), ("s", saved["mean"]):
        assert np.array_equal(found[key], converted(saved[key], shape, found[key].dtype, mean))


def test_a_load_that_converts_takes_little_memory(tmp_path):
    p = np.ones((50_000, 64), np.float32)
    fo.Adam(p).save(tmp_path / "run")
    opt = fo.Adam(p, state_dtype="int8")
    with traced_memory() as memory:
        opt.load(tmp_path / "run")
    assert memory.peak < p.nbytes / 5
