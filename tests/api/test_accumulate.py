"""`accumulate`. test_stages.py and test_stateful.py have it beside the other options."""

import copy

import numpy as np
import pytest
from array_cases import bfloat16
from observing import bits, refused, saved

import fastoptim as fo

ROW = fo.Rows([1], [[1.0, 2.0]])


def descent(dtype=np.float64, **options):
    params = {"W": np.zeros((3, 2), dtype), "b": np.zeros(2, dtype)}
    return params, fo.SGD(params, lr=1, maximize=True, **options)


def test_the_step_takes_every_kind_of_term_once():
    params, opt = descent()
    for term in (ROW, np.ones((3, 2), np.int8), fo.Outer([1, 0, 2], [10, 10]), None, ROW):
        opt.accumulate({"W": term, "b": [1, 2]})
    assert (opt.step_count, params["b"].any()) == (0, False)
    opt.step({"W": np.ones((3, 2)), "b": None}, grad_scale=0.5)
    opt.step({"W": None, "b": None})
    assert params["W"].tolist() == [[6, 6], [2, 3], [11, 11]]
    assert params["b"].tolist() == [2.5, 5]
    opt.accumulate({"W": None, "b": [1, 1]})
    opt.step(None)
    assert params["b"].tolist() == [3.5, 6]


@pytest.mark.parametrize("sparse", [False, True])
def test_narrow_gradients_are_summed_in_float32(sparse):
    p, g = np.zeros(1, bfloat16), np.ones(1, bfloat16)
    opt = fo.SGD(p, lr=1)
    for _ in range(1024):
        opt.accumulate(fo.Rows([0], g) if sparse else g)
    opt.step(None)
    assert p[0] == -1024


def test_rows_stay_sparse_and_are_copied():
    p = np.ones((3, 1))
    opt = fo.SGD(p, lr=1, weight_decay=0.5)
    ids, values = np.array([[0]]), np.array([[[1.0]]])
    opt.accumulate(fo.Rows(ids, values))
    ids[...], values[...] = 2, 2
    opt.step(fo.Rows(ids, values))
    assert p.ravel().tolist() == [-0.5, 1, -1.5]


@pytest.mark.parametrize("action", ["accumulate", "step"])
@pytest.mark.parametrize(
    "bad", [np.ones(3), fo.Rows([2], [1.0]), fo.Rows([-1], [1.0]), "text"], ids=repr
)
def test_bad_input_leaves_the_sum_as_it_was(action, bad):
    params, opt = descent()
    opt.accumulate({"W": np.ones((3, 2)), "b": np.ones(2)})
    with refused((TypeError, ValueError, IndexError), "gradient 'b'", opt, params):
        getattr(opt, action)({"W": np.ones((3, 2)), "b": bad})
    opt.step(None)
    assert (params["W"] == 1).all()


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_step_that_is_not_finite_drops_its_whole_batch(nonfinite):
    params, opt = descent(nonfinite=nonfinite)
    opt.accumulate({"W": ROW, "b": [np.inf, 0]})
    if nonfinite == "raise":
        with pytest.raises(FloatingPointError, match="'b'"):
            opt.step({"W": ROW, "b": [1, 1]})
    else:
        opt.step({"W": ROW, "b": [1, 1]})
    opt.step({"W": None, "b": [1, 1]})
    assert (opt.step_count, params["W"].any(), params["b"].tolist()) == (1, False, [1, 1])


@pytest.mark.parametrize("way", ["file", "state dict", "copy"])
def test_checkpoints_keep_the_sum(way):
    (params, opt), (other, resumed) = descent(np.float32), descent(np.float32)
    resumed.accumulate({"W": ROW, "b": [9, 9]})
    for term in (ROW, np.full((3, 2), 0.1), ROW):
        opt.accumulate({"W": term, "b": None})
    if way == "file":
        resumed.load(saved(opt))
    elif way == "state dict":
        resumed.load_state_dict(opt.state_dict())
    else:
        other, resumed = copy.deepcopy((params, opt))
    for run in (opt, resumed):
        run.step({"W": ROW, "b": None})
    assert bits([other, resumed]) == bits([params, opt])
    np.testing.assert_allclose(params["W"][1], [3.1, 6.1])


def test_a_snapshot_with_rows_out_of_range_is_refused():
    _, opt = descent()
    opt.accumulate({"W": ROW, "b": None})
    snapshot = opt.state_dict()
    snapshot["state"]["W"]["accumulated_ids"][0] = 3
    with refused(ValueError, "'accumulated_ids' of parameter 'W' lies outside", opt):
        opt.load_state_dict(snapshot)


@pytest.mark.parametrize("grows", [False, True])
def test_a_pending_sum_of_any_layout_resumes_with_the_same_bits(grows):
    grads = np.random.default_rng(0).lognormal(size=(9, 40, 70))
    opt, resumed = (fo.SGD(np.ones((40, 70), order="F"), clip_norm=1) for _ in range(2))
    if grows:
        resumed = fo.SGD(np.ones((0, 70)), clip_norm=1)
        resumed.accumulate(np.ones((0, 70)))
        resumed.params = opt.params.copy("F")
    else:
        opt.accumulate(grads[0])
        resumed.load_state_dict(opt.state_dict())
    for g in grads:
        for run in (opt, resumed):
            run.accumulate(g)
            run.step(None)
        assert opt.grad_norm == resumed.grad_norm
