"""After `params` is assigned, state belongs to the same weights as before, or is refused."""

import numpy as np
import pytest
from observing import bits, refused
from optimizer_table import FULLEST, each_of

import fastoptim as fo


def with_momentum_1_2_3():
    opt = fo.SGD({"w": np.array([10.0, 20, 30])}, lr=1, momentum=0.9)
    opt.step({"w": [1, 2, 3]})
    return opt


def moves(opt):
    before = {name: p.copy() for name, p in opt.params.items()}
    opt.step({name: np.zeros_like(p) for name, p in before.items()})
    return {name: (p - before[name]).round(6).tolist() for name, p in opt.params.items()}


def test_rows_that_moved_are_refused_until_assign_says_where():
    opt = with_momentum_1_2_3()
    pruned = {"w": np.append(opt.params["w"][1:], [7, 8])}
    with refused(ValueError, "does not begin with its old rows (say where each row was", opt):
        opt.params = pruned
    opt.assign(pruned, rows={"w": [1, 2, -1, -1]})
    assert moves(opt) == {"w": [-1.8, -2.7, 0, 0]}


def test_a_view_in_another_order_is_refused_until_assign_says_which():
    opt = with_momentum_1_2_3()
    backwards = {"w": opt.params["w"][::-1]}
    with refused(ValueError, "parameter 'w' is its old array, rearranged (say where", opt):
        opt.params = backwards
    opt.assign(backwards, rows={"w": [2, 1, 0]})
    assert moves(opt) == {"w": [-2.7, -1.8, -0.9]}


@pytest.mark.parametrize(
    ("index", "expected"),
    [([2, 2, 0], [-2.7, -2.7, -0.9]), ([True, False, True], [-0.9, -2.7]), ([-1] * 3, [0] * 3)],
    ids=["clone", "mask", "reset"],
)
def test_an_index_clones_prunes_and_resets(index, expected):
    opt = with_momentum_1_2_3()
    opt.assign({"w": opt.params["w"][index]}, rows={"w": index})
    assert moves(opt) == {"w": expected}


def test_a_known_array_takes_its_state_to_another_name():
    a, b = np.zeros(1), np.zeros(1)
    opt = fo.SGD([a, b], lr=1, momentum=0.5)
    opt.step([[2], [4]])
    opt.params = {"0": b, "1": np.zeros(1), "view": a[:]}
    assert moves(opt) == {"0": [-2], "1": [0], "view": [-1]}


def test_arrays_that_moved_within_the_container_wait_for_an_assignment():
    opt = fo.SGD(params := [np.zeros(1), np.zeros(1)], lr=1, momentum=0.5)
    opt.step([[2], [4]])
    params[:] = params[1], np.zeros(1)
    with refused(ValueError, "parameter '0' was '1' (write opt.params = opt.params", params):
        opt.step([[0], [0]])
    opt.params = params
    opt.step([[0], [0]])
    assert [p.item() for p in params] == [-6, 0]


def test_a_loose_load_takes_the_state_of_a_frozen_parameter():
    opt = fo.SGD({"w": np.zeros(3)}, lr=1, momentum=0.9, groups=[fo.Group("w", frozen=True)])
    opt.load_state_dict(with_momentum_1_2_3().state_dict(), strict=False)
    opt.groups = None
    assert moves(opt) == {"w": [-0.9, -1.8, -2.7]}


@each_of(FULLEST, lambda v: v.is_elementwise or "rowwise" in v.options)
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_reordered_rows_go_on_as_before(variant, state_dtype):
    rng = np.random.default_rng(0)
    start, order = rng.normal(size=(6, 64)).astype(np.float32), rng.permutation(6)
    opt, twin = (variant.build(start.copy(), ema=0.9, state_dtype=state_dtype) for _ in range(2))
    for run in (opt, twin):
        run.step(start)
        run.step(fo.Rows([1], start[:1]))  # The other rows' averages now wait.
        run.accumulate(fo.Rows([2, 4], start[:2]))
    opt.assign(opt.params[order], rows={"": order})
    opt.step(start[order])
    twin.step(start)
    with opt.averaged(), twin.averaged():
        np.testing.assert_array_equal(opt.params, twin.params[order])


def test_a_new_rows_average_starts_at_its_weights():
    opt = fo.SGD(np.ones(2), lr=1, ema=0.9)
    opt.step([1, 2])
    opt.assign(np.array([-1.0, 5]), rows={"": [1, -1]})
    opt.step([0, 0])
    with opt.averaged():
        np.testing.assert_allclose(opt.params, [-1, 5])


@pytest.mark.parametrize(
    ("array", "rows", "kind", "message"),
    [
        (np.ones(2), None, ValueError, "parameter 'w' has shape (2,) but had shape (3,)"),
        (np.ones((3, 1)), None, ValueError, "only axis 0 may change"),
        (np.ones(3, np.float32), None, TypeError, "parameter 'w' has dtype float32"),
        (np.ones(2), {"w": [0, 3]}, IndexError, "has 3, but there were 3 rows"),
        (np.ones(2), {"w": [0, -2]}, IndexError, "has -2"),
        (np.ones(2), {"w": [0]}, ValueError, "has shape (1,), but there are 2 rows"),
        (np.ones(2), {"w": [0.0, 1.0]}, TypeError, "must be integers"),
        (np.ones(3), {"v": [0]}, ValueError, "rows names 'v'"),
        (np.ones(3), [0, 1, 2], TypeError, "rows must be {name: index}"),
    ],
)
def test_what_does_not_fit_changes_nothing(array, rows, kind, message):
    opt = with_momentum_1_2_3()
    with refused(kind, message, opt, opt.params):
        opt.assign({"w": array}, rows=rows)
    assert moves(opt) == {"w": [-0.9, -1.8, -2.7]}


def test_a_selector_is_asked_again():
    frozen = {"a"}
    group = fo.Group(lambda name, p: name in frozen, frozen=True)
    opt = fo.SGD({"a": np.zeros(1), "b": np.zeros(1)}, lr=1, groups=[group])
    frozen ^= {"a", "b"}
    opt.groups = [group]
    opt.step({"a": [1], "b": [1]})
    assert bits(opt.params) == bits({"a": -np.ones(1), "b": np.zeros(1)})


@pytest.mark.parametrize("gradient", [fo.Rows([0], [1]), [1.0]], ids=["rows", "dense"])
def test_a_pending_sum_outlives_a_freeze(gradient):
    opt = fo.SGD({"w": np.zeros(1)}, lr=1)
    opt.accumulate({"w": gradient})
    opt.groups = [fo.Group("w", frozen=True)]
    opt.groups = None
    opt.step(None)
    assert opt.params["w"] == -1


def test_int8_state_of_another_shape_is_refused():
    wide, tall = (
        fo.Adam(np.ones(s, np.float32), state_dtype="int8") for s in [(64, 128), (128, 64)]
    )
    wide.step(wide.params.copy())
    with refused(ValueError, "is for shape (64, 128)", tall):
        tall.load_state_dict(wide.state_dict())
