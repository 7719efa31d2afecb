"""`all_reduce`, with threads as the ranks. tests/with_mpi has real processes."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastoptim as fo


def on_two_ranks(grads, **options):
    """Each rank's optimizer, and what its step raised."""
    barrier, shares = threading.Barrier(2, timeout=60), []

    def all_reduce(values):
        shares.append(values.copy())
        barrier.wait()
        values[...] = sum(shares)

    def rank(own):
        params, groups = {"own": np.zeros(1), "both": np.zeros(1)}, [fo.Group("both", replicas=2)]
        opt = fo.SGD(params, lr=1, groups=groups, all_reduce=all_reduce, **options)
        try:
            opt.step({"own": [own], "both": [12]})
        except FloatingPointError as error:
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


def test_checkpoints_do_not_record_it():
    (opt, _), _ = on_two_ranks([3, 4])
    opt.save(file := io.BytesIO())
    alone = fo.SGD({"own": np.zeros(1), "both": np.zeros(1)})
    alone.load(io.BytesIO(file.getvalue()))
    assert (alone.all_reduce, alone.params["own"][0]) == (None, -3)


def test_replicas_are_refused_without_it():
    with pytest.raises(ValueError, match="replicas needs an optimizer with all_reduce"):
        fo.SGD(np.ones(1), groups=[fo.Group("*", replicas=2)])
