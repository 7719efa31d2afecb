"""`softmax_cross_entropy`, for each form of label and for extreme logits."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from observing import bits
from scipy.special import expit, log_softmax, softmax
from threadpoolctl import threadpool_limits

from fastoptim.training import softmax_cross_entropy


@pytest.mark.parametrize("shape", [(5,), (7, 5), (2, 3, 5), (5, 5)])
def test_cross_entropy_agrees_with_scipy_for_every_form_of_label(shape):
    rng = np.random.default_rng(0)
    logits = np.asfortranarray(rng.normal(0, 3, shape))
    labels = np.asarray(rng.integers(shape[-1], size=shape[:-1]))
    hot = np.eye(shape[-1])[labels]
    forms = [labels, labels.tolist(), labels.astype(np.uint8), labels * 1.0, labels[..., None]]
    for form in forms + ([hot, hot > 0] if len(shape) > 1 else []):
        loss, gradient = softmax_cross_entropy(logits, form)
        assert_allclose(loss, -(hot * log_softmax(logits, -1)).sum(-1).mean(), 1e-12)
        assert_allclose(gradient, (softmax(logits, -1) - hot) / labels.size, 0, 1e-15)


def test_soft_labels():
    logits, labels = np.array([[1.0, 2, 4], [0, -1, 3]]), np.array([[0.2, 0.3, 0.5], [0.9, 0.1, 0]])
    loss, gradient = softmax_cross_entropy(logits, labels)
    assert_allclose(loss, -(labels * log_softmax(logits, 1)).sum() / 2, 1e-14)
    assert_allclose(gradient, (softmax(logits, 1) - labels) / 2, 1e-14)
    assert labels[0, 2] == 0.5


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, int])
def test_huge_logits_in_every_dtype(dtype):
    logits = np.array([[1e4, -1e4], [1e4, -1e4]]).astype(dtype)
    with np.errstate(all="raise"):
        loss, gradient = softmax_cross_entropy(logits, [0, 1])
    assert loss.dtype == gradient.dtype == (float if dtype is int else dtype)
    assert float(loss) == float(logits[0, 0])
    assert gradient.tolist() == [[0, 0], [0.5, -0.5]]


@pytest.mark.parametrize("labels", [[0], [[1, 0]]])
def test_a_tiny_loss_keeps_its_digits(labels):
    loss, gradient = softmax_cross_entropy([[100.0, 0]], labels)
    assert_allclose([loss, -gradient[0, 0], gradient[0, 1]], math.exp(-100), 1e-14)


@pytest.mark.parametrize("labels", [[0], [[1, 0, 0]]])
def test_masked_classes(labels):
    loss, gradient = softmax_cross_entropy([[0, -np.inf, 0]], labels)
    assert_allclose(loss, math.log(2))
    assert gradient.tolist() == [[-0.5, 0, 0.5]]
    assert softmax_cross_entropy([[-np.inf, 0, 0]], labels)[0] == np.inf


@pytest.mark.parametrize("row", [[np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]])
def test_diverged_logits_give_nan(row):
    loss, gradient = softmax_cross_entropy([row], [1])
    assert np.isnan(loss)
    assert np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, -1], "from 0 to 2, but one is -1"),
        ([0, 3], "one is 3"),
        ([0, 0.5], "one is 0.5"),
        ([0, np.nan], "one is nan"),
        ([0], r"shape \(1,\)"),
        (["a", "b"], "real numbers"),
        ([[1, 1, 0], [0, 0, 1]], "summing to 1"),
        ([[2, -1, 0], [0, 0, 1]], "not negative"),
        (np.ma.array([0, 1], mask=[0, 1]), "masked"),
    ],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        softmax_cross_entropy(np.zeros((2, 3)), labels)


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        ([2, -1, 0.5], [0, 1, 0]),
        ([2, -1, 0.5], [1, 1, 0]),
        ([2, -1], [0.25, 0.75]),
        ([[2], [-1]], [0, 0]),
        ([[2], [-1]], [[0], [1]]),
    ],
)
def test_binary_logits_are_refused_with_both_spellings(logits, labels):
    with pytest.raises(ValueError, match=r"ambiguous.*np\.stack.*logits\[None\]"):
        softmax_cross_entropy(logits, labels)


def test_the_spelling_for_binary_logits_is_the_logistic_loss():
    z, labels = np.array([2, -1, 0.5]), np.array([0, 1, 0])
    loss, gradient = softmax_cross_entropy(np.stack([np.zeros_like(z), z], axis=-1), labels)
    assert_allclose(loss, np.mean(np.logaddexp(0, z) - labels * z), 1e-14)
    assert_allclose(gradient[..., 1], (expit(z) - labels) / 3, 1e-14)


@pytest.mark.parametrize("padding", [-100, 0, 4])
def test_padding_has_no_part_in_the_loss(padding):
    logits = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    labels = np.array([[1, 3, padding], [2, padding, padding]])
    kept = labels != padding
    logits[1, 1], logits[1, 2] = np.nan, -np.inf
    loss, gradient = softmax_cross_entropy(logits, labels, ignore_index=padding)
    hot = np.eye(4)[labels[kept]]
    assert (loss.dtype, gradient.dtype) == (np.float32, np.float32)
    assert_allclose(loss, -(hot * log_softmax(logits[kept], -1)).sum() / 3, 1e-6)
    assert_allclose(gradient[kept], (softmax(logits[kept], -1) - hot) / 3, atol=1e-7)
    assert not gradient[~kept].any()


def test_a_batch_of_padding_alone_has_no_loss_and_no_gradient():
    loss, gradient = softmax_cross_entropy(np.ones((2, 3)), [-1, -1], ignore_index=-1)
    assert np.isnan(loss)
    assert gradient.tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("labels", "index", "message"),
    [([0, -2], -1, "one is -2"), (np.eye(2), 0, "needs class numbers"), ([0, 1], 0.5, "integer")],
)
def test_ignore_index_excuses_nothing_else(labels, index, message):
    with pytest.raises((TypeError, ValueError), match=message):
        softmax_cross_entropy(np.zeros((2, 2)), labels, ignore_index=index)


@pytest.mark.parametrize("classes", [2, 3, 7, 8, 9, 17, 1000, 20_011, 140_003])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("soft", [False, True])
def test_every_element_is_right_to_rounding(isa, classes, dtype, soft):
    rng, rows = np.random.default_rng(classes), 3 + 3000 // classes if classes < 1e5 else 1
    logits = (rng.integers(-(2**14), 2**14, (rows, classes)) / 2**9).astype(dtype)
    labels = np.where(np.arange(rows) % 2, logits.argmax(1), rng.integers(classes, size=rows))
    hot = labels[:, None] == np.arange(classes)
    loss, gradient = softmax_cross_entropy(logits, hot if soft else labels)
    gaps = logits.max(1, keepdims=True).astype(float) - logits
    exps = np.exp(-gaps)
    rest, total = np.where(hot, 0, exps).sum(1), exps.sum(1)
    tolerance = 0.51 * 2**-23 if dtype is np.float32 else 8 * 2**-52
    assert_allclose(
        gradient, np.where(hot, -rest[:, None], exps) / total[:, None] / rows, tolerance
    )
    assert_allclose(loss, np.mean(gaps[hot] + np.log1p(rest + (exps[hot] - 1))), tolerance)


@pytest.mark.parametrize("shape", [(3001, 77), (1, 200_001)])
def test_the_threads_change_no_bit_of_the_loss(shape):
    rng, results = np.random.default_rng(0), []
    logits, labels = rng.normal(size=shape), rng.integers(shape[1], size=shape[0])
    for threads in (1, 3):
        with threadpool_limits(threads):
            results.append(softmax_cross_entropy(logits, labels, ignore_index=5))
    assert bits(results[0]) == bits(results[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [100, 70_001])
def test_a_long_row_that_is_mostly_masked_or_holds_a_nan(isa, classes, dtype):
    logits = np.full((1, classes), -np.inf, dtype)
    logits[0, [40, -1]] = -5
    loss, gradient = softmax_cross_entropy(logits, [40])
    assert_allclose(loss, math.log(2))
    assert gradient[gradient != 0].tolist() == [-0.5, 0.5]
    for place in (0, 41, classes - 2):
        spoiled = np.where(np.arange(classes) == place, dtype(np.nan), logits)
        loss, gradient = softmax_cross_entropy(spoiled, [40])
        assert np.isnan(loss)
        assert np.isnan(gradient).all()
