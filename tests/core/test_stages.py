"""Every combination of options equals the reference, applied one stage after another."""

import contextlib
import math

import numpy as np
import pytest
from array_cases import exactly_summable, layouts, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from optimizer_table import OPTIONS, VARIANTS
from reference_optimizer import ReferenceOptimizer, ReferenceParameter

import fastoptim as fo
from fastoptim._core import runtime

SHAPES = {"table": (6, 19), "cube": (4, 3, 2), "bias": (5,), "gain": ()}

STAGES = {
    "lr": st.sampled_from([0.01, 0.003]),
    "clip_value": st.sampled_from([None, 0.7, 0.2]),
    "maximize": st.booleans(),
    "bounds": st.sampled_from([None, None, (0, None), (-0.5, 0.75)]),
    "ema": st.sampled_from([None, 0.9, 0.5, 0.0]),
    "weight_decay": st.sampled_from([0.0, 0.05]),
}
all_stages, some_stages = st.fixed_dictionaries(STAGES), st.fixed_dictionaries({}, optional=STAGES)


def random_gradient(rng, p):
    kind = rng.choice(["dense", "rows", "none"] if p.ndim else ["dense", "none"])
    if kind == "none":
        return None
    ids = rng.integers(len(p), size=rng.integers(7)) if kind == "rows" else None
    shape = p.shape if ids is None else ids.shape + p.shape[1:]
    values = np.asarray(
        exactly_summable(rng.normal(size=shape)),
        rng.choice(["f4", "f8"]),
        order=rng.choice(["C", "F"]),
    )
    return values if ids is None else fo.Rows(ids, values, copy=False)


def spoil(grads, rng, value):
    arrays = [g.values if isinstance(g, fo.Rows) else g for g in grads.values() if g is not None]
    if arrays := [array for array in arrays if array.size]:
        array = arrays[rng.integers(len(arrays))]
        array.flat[rng.integers(array.size)] = value


def draw_optimizers(draw, cls, params):
    variant = draw(st.sampled_from([v for v in VARIANTS if v.cls is cls]))
    shared = draw(all_stages)
    whole_step = {
        "clip_norm": draw(st.sampled_from([None, None, 2.0, 8.0, math.inf])),
        "nonfinite": draw(st.sampled_from(["raise", "skip", "propagate"])),
    }
    members = {"*b*e": ["table", "cube"], "*b*": ["table", "cube", "bias"]}
    groups = {glob: draw(some_stages) for glob in members} if draw(st.booleans()) else {}

    options = dict.fromkeys(params, shared)
    for glob, values in reversed(groups.items()):
        if "ema" in values:
            values["ema"] = variant.ema(values["ema"])
        options |= {name: options[name] | values for name in members[glob]}
    parameters = {}
    for name, p in params.items():
        stages = dict(options[name])
        own = variant.with_options(weight_decay=stages.pop("weight_decay"))
        parameters[name] = ReferenceParameter(own, p, **stages)
    listed = [fo.Group(glob, **values) for glob, values in groups.items()]
    opt = variant.build(params, groups=listed, **shared, **whole_step)
    return variant, opt, ReferenceOptimizer(parameters, **whole_step)


@pytest.mark.parametrize("cls", OPTIONS)
@settings(max_examples=30)
@given(data=st.data(), isa=st.sampled_from(fo.info()["available_isas"]), seed=seeds)
def test_any_combination_of_options(restore_runtime, cls, data, isa, seed):
    runtime.set_isa(isa)
    draw, rng = data.draw, np.random.default_rng(seed)
    params = {
        name: draw(layouts(len(shape))).place(np.asarray(rng.normal(size=shape), dtype))
        for (name, shape), dtype in zip(
            SHAPES.items(), rng.choice(["f4", "f8", "f8"], 4), strict=True
        )
    }
    variant, opt, model = draw_optimizers(draw, cls, params)

    for _ in range(8):
        grads = {k: variant.gradient(random_gradient(rng, p), p.shape) for k, p in params.items()}
        if rng.random() < 0.15:
            opt.accumulate(grads)
            model.accumulate(grads)
            continue
        if rng.random() < 0.15 and opt.nonfinite != "propagate":
            spoil(grads, rng, rng.choice([np.nan, np.inf, -np.inf]))
        grad_scale = rng.choice([1.0, 1.0, 0.3, -2.0])
        raises = model.step(grads, grad_scale)
        with pytest.raises(FloatingPointError) if raises else contextlib.nullcontext():
            opt.step(grads, grad_scale)
        if opt.clip_norm is not None and math.isfinite(model.grad_norm):
            assert opt.grad_norm == pytest.approx(model.grad_norm, rel=1e-12)
    model.assert_matches(opt, params)
