"""Results have the same bits on every instruction set and with any number of threads."""

import numpy as np
import pytest
from array_cases import assert_same_bits, bfloat16
from optimizer_table import each_class, each_elementwise_class, each_variant

import fastoptim as fo
from fastoptim._core import runtime

pytestmark = pytest.mark.usefixtures("restore_runtime")

# The dtypes of weights and gradients. With each goes full state, and bfloat16 state.
STORAGE = [
    (np.float32, np.float32),
    (np.float32, np.float64),
    (np.float32, np.float16),
    (np.float32, bfloat16),
    (np.float64, np.float64),
    (np.float64, np.float32),
    (bfloat16, bfloat16),
    (bfloat16, np.float32),
]


def problem(shape):
    rng = np.random.default_rng(0)
    params, grads = {}, {}
    for state in ("full", "narrow"):
        for i, (weight, gradient) in enumerate(STORAGE):
            params[f"{state}/{i}"] = rng.normal(size=shape).astype(weight)
            grads[f"{state}/{i}"] = rng.standard_cauchy(shape).clip(-6e4, 6e4).astype(gradient)
    params["table"] = rng.normal(size=shape).astype(np.float32)
    grads["table"] = fo.Rows(rng.integers(shape[0], size=shape[0]), rng.normal(size=shape))
    return params, grads


def trained(variant, params, grads, scales, **options):
    params = {name: p.copy() for name, p in params.items()}
    opt = variant.build(params, groups=[fo.Group("narrow/*", state_dtype="bfloat16")], **options)
    grads = {name: variant.gradient(g, params[name].shape) for name, g in grads.items()}
    norms = []
    for scale in scales:
        opt.step(grads, grad_scale=scale)
        norms.append(opt.grad_norm)
    return params, opt.state_dict()["state"], norms


ISAS = fo.info()["available_isas"]
SMALL, LARGE = problem((7, 11)), problem((131, 127))
EVERY_STAGE = {"clip_norm": 50.0, "clip_value": 1.0, "ema": 0.9}


if len(ISAS) > 1:  # With one there is nothing to compare. .ci/native compares x86-64 with Arm.

    @each_variant
    def test_instruction_sets_agree(variant):
        for options in ({}, EVERY_STAGE):
            results = []
            # SSE2 has no fused multiply-add, which Muon's products use elsewhere.
            for isa in [i for i in ISAS if i != "sse2" or variant.cls is not fo.Muon]:
                runtime.set_isa(isa)
                results.append(trained(variant, *SMALL, [1, -0.3, 1, 2, -1, 1, 0.1], **options))
            assert_same_bits(results[1:], results[:-1])


@each_class
def test_thread_counts_agree(variant):
    results = []
    for threads in (1, 2, 5):
        fo.set_num_threads(threads)
        results.append(trained(variant, *LARGE, [1, -0.3], **EVERY_STAGE))
    assert_same_bits(results[1:], results[:-1])


@each_elementwise_class
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tail_has_the_arithmetic_of_the_body(variant, isa, dtype):
    p, g = np.random.default_rng(0).normal(size=(2, 64)).astype(dtype)
    pieces = p.copy()
    whole, split = variant.build(p), variant.build(list(pieces.reshape(-1, 1)))
    for _ in range(7):
        whole.step(g)
        split.step(list(g.reshape(-1, 1)))
    assert_same_bits(pieces, p)


@each_variant
def test_a_stage_that_does_not_act_changes_no_bit(variant):
    """A step without stages may take a specialised copy of the loop."""
    *plain, _ = trained(variant, *SMALL, [1, 0.3])
    for stage in ({"nonfinite": "skip"}, {"clip_norm": 1e30}, {"clip_value": 1e30}):
        *staged, _ = trained(variant, *SMALL, [1, 0.3], **stage)
        assert_same_bits(staged, plain)
