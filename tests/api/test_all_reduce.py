"""`all_reduce`, with threads as the ranks. tests/with_mpi has real processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from observing import saved

import fastoptim as fo


def on_two_ranks(grads, pending=None, **options):
    """Each rank's optimizer, and what its step raised."""
    barrier, shares = threading.Barrier(2, timeout=60), []

    def all_reduce(values):
        shares.append(values.copy())
        barrier.wait()
        values[...] = sum(shares)

    def rank(own):
        params, groups = {"own": np.zeros(1), "both": np.zeros(1)}, [fo.Group("both", replicas=2)]
        opt = fo.SGD(params, lr=1, groups=groups, all_reduce=all_reduce, **options)
        opt.accumulate({"own": pending, "both": None})
        try:
            opt.step({"own": [own], "both": [12]})
        except Exception as error:
            return opt, error
        return opt, None

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, grads))


def test_the_norm_is_the_whole_models_and_counts_replicas_once():
    for (opt, _), own in zip(on_two_ranks([3, 4], clip_norm=6.5), [3, 4], strict=True):
        assert opt.grad_norm == pytest.approx(13)
        assert [p[0] for p in opt.params.values()] == pytest.approx([-own / 2, -6])


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_one_bad_gradient_stops_every_rank(nonfinite):
    for opt, error in on_two_ranks([3, np.nan], nonfinite=nonfinite):
        assert (opt.step_count, opt.params["both"][0]) == (0, 0)
        assert (error is not None, opt.skipped_steps) == (nonfinite == "raise", nonfinite == "skip")


@pytest.mark.parametrize(("bad", "kind"), [("text", TypeError), ([1, 2], ValueError)])
def test_input_that_one_rank_refuses_stops_every_rank_alike(bad, kind):
    ranks = on_two_ranks([3, bad], pending=[1])
    assert [type(error) for _, error in ranks] == [RuntimeError, kind]
    assert "failed in another process" in str(ranks[0][1])
    for opt, _ in ranks:
        assert (opt.state_dict()["state"]["own"], opt.params["both"][0]) == ({"count": 0}, 0)


@pytest.mark.parametrize(
    "arguments", [([np.nan],), ([1, 2],), (fo.Rows([5], [1]),), ([1], np.nan)], ids=repr
)
def test_a_step_that_raises_calls_it_once(arguments):
    calls = []
    with pytest.raises(Exception, match="nothing was updated"):
        fo.SGD(np.ones(1), all_reduce=calls.append).step(*arguments)
    assert len(calls) == 1


def test_checkpoints_do_not_record_it():
    (opt, _), _ = on_two_ranks([3, 4])
    file = saved(opt)
    alone = fo.SGD({"own": np.zeros(1), "both": np.zeros(1)})
    alone.load(file)
    assert (alone.all_reduce, alone.params["own"][0]) == (None, -3)


def test_replicas_are_refused_without_it():
    with pytest.raises(ValueError, match="replicas needs an optimizer with all_reduce"):
        fo.SGD(np.ones(1), groups=[fo.Group("*", replicas=2)])
