"""What `load` refuses as another run, and what `strict=False` takes from one."""

import io
import json
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from observing import bits, refused, saved
from optimizer_table import FULLEST, VARIANTS, each_of, slots_of

import fastoptim as fo
from fastoptim.schedules import cosine, warmup

SHAPES = {"W": (2, 3), "b": (3,)}


def run(cls=fo.AdamW, steps=0, shapes=SHAPES, **options):
    params = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    opt = cls(params, **options)
    for _ in range(steps):
        opt.step({name: p + 1 for name, p in params.items()})
    return params, opt


def assert_both_refuse(saver, loader, message):
    with refused(ValueError, message, loader):
        loader[1].load(saved(saver[1]))
    with refused(ValueError, message, loader):
        loader[1].load_state_dict(saver[1].state_dict())


def test_each_difference_is_listed():
    assert_both_refuse(
        run(steps=3, lr=cosine(0.1, 9), betas=(0.9, 0.95), clip_norm=1),
        run(),
        "lr was a schedule and is 0.001 here; betas was (0.9, 0.95) and is (0.9, 0.999) here; "
        "clip_norm was 1 and is None here.",
    )


SHARED = {
    "weight_decay": 0.5,
    "maximize": True,
    "clip_value": math.inf,
    "ema": 0.9,
    "nonfinite": "skip",
    "seed": 2**64 - 1,
}


@pytest.mark.parametrize("key", SHARED)
def test_every_shared_hyperparameter_counts(key):
    plain, other = run(steps=1), run(steps=1, **{key: SHARED[key]})
    assert_both_refuse(plain, other, f"{key} was")
    assert_both_refuse(other, plain, f"{key} was")
    assert other[1].load(saved(other[1])) == ([], [])


@each_of(VARIANTS, lambda v: v.options)
def test_every_option_of_every_class_counts(variant):
    plain, other = run(variant.cls), run(variant.build)
    for key in (k for k, value in variant.options.items() if value != getattr(plain[1], k)):
        assert_both_refuse(plain, other, f"{key} was")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eps": 0.5}, "eps was 0.5 and is 1e-08 here for parameter 'b'."),
        ({"lr": 0.5}, "lr was 0.5 and is None here for parameter 'b'."),
        ({"lr": cosine(1, 9)}, "lr was a schedule and is None here for parameter 'b'."),
        ({"lr_scale": 0.5}, "lr_scale was 0.5 and is 1.0 here for parameter 'b'."),
    ],
)
def test_a_groups_difference_names_its_parameter(overrides, message):
    assert_both_refuse(run(groups=[fo.Group("b", **overrides)]), run(), message)


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        (0.1, cosine(0.1, 9), "lr was 0.1 and is a schedule here"),
        (lambda k: k, lambda k: 2 * k, "gave 3.0 at step 3 and gives 6.0 here"),
        (warmup(cosine(1, 100), 10), warmup(cosine(1, 200), 10), "at step 19 and gives"),
    ],
)
def test_another_schedule_is_refused(before, now, message):
    assert_both_refuse(run(steps=3, lr=before), run(lr=now), message)


def test_the_same_settings_written_another_way_load():
    groups = [fo.Group("b", weight_decay=0)]
    saver = run(
        steps=2, lr=cosine(0.1, 9), betas=(0.5, 0.75), groups=groups, state_dtype="bfloat16"
    )
    loader = run(
        lr=lambda k: 0.05 + 0.05 * math.cos(k * math.pi / 9),
        betas=np.array([0.5, 0.75]),
        amsgrad=np.False_,
        weight_decay=np.float32(0),
        groups=[fo.Group("W", weight_decay=Fraction(1, 100))],
        state_dtype=ml_dtypes.bfloat16,
    )
    loader[1].load(saved(saver[1]))
    assert bits(loader[0]) == bits(saver[0])


def test_a_schedule_that_ends_with_its_run_does_not_stop_a_save():
    params, opt = run(steps=2, lr=[0.1, 0.2].__getitem__)
    other, loader = run(lr=[0.1, 0.2].__getitem__)
    loader.load(saved(opt))
    assert bits(other) == bits(params)


def test_the_manifest_is_standard_json():
    with np.load(saved(run(clip_norm=math.inf)[1])) as file:
        manifest = json.loads(file["manifest"].tobytes(), parse_constant=pytest.fail)
    assert manifest["version"] == 3
    assert manifest["groups"][0]["hyperparameters"]["clip_norm"] == "inf"


def test_without_strict_a_run_goes_on_with_this_optimizers_settings():
    params, opt = run(steps=3, lr=cosine(0.1, 9), ema=0.5)
    opt.lr_scale = 0.1
    other, loader = run(lr=0.25, weight_decay=0.5, ema=0.5)
    assert loader.load(saved(opt), strict=False) == ([], [])
    opt.lr, opt.weight_decay = lambda k: 0.25, 0.5
    for each in (opt, loader):
        each.step({name: np.ones(shape) for name, shape in SHAPES.items()})
    assert (loader.step_count, loader.lr_scale) == (4, 1)
    assert bits([other, loader.state_dict()["state"]]) == bits([params, opt.state_dict()["state"]])


def test_fine_tuning_takes_what_fits_and_starts_its_own_schedule():
    params, opt = run(steps=3, shapes=SHAPES | {"old": (1,)})
    other, loader = run(shapes={"W": (2, 3), "b": (5,), "new": (1,)}, lr=warmup(0.1, 9), ema=0.5)
    fresh = bits([other, loader.state_dict()["state"]])
    result = loader.load(saved(opt), strict=False)
    assert result.missing_keys == ["W/average", "b", "new"]
    assert result.unexpected_keys == ["b", "old"]
    state = loader.state_dict()["state"]
    assert loader.step_count == 0
    assert bits(slots_of(state["W"])) == bits(slots_of(opt.state_dict()["state"]["W"]))
    assert state["W"]["count"] == 3
    for name in ("b", "new"):
        assert bits([other[name], state[name]]) == [fresh[0][name], fresh[1][name]]
    with loader.averaged():
        assert bits(other["W"]) == bits(params["W"])


MOMENTS = {fo.Adam, fo.AdamW, fo.RAdam, fo.NAdam, fo.Adamax, fo.Lion, fo.LAMB}
# The classes whose state each class can use, beside its own.
TAKES = dict.fromkeys([fo.Adam, fo.AdamW, fo.RAdam, fo.LAMB], MOMENTS - {fo.Adamax, fo.Lion})
TAKES |= {fo.Lion: MOMENTS, fo.RMSprop: {fo.Adadelta}, fo.SGD: {fo.RMSprop}}


ONE_OF_EACH = [variant for variant in FULLEST if "rowwise" not in variant.options]


@pytest.mark.parametrize("loader", ONE_OF_EACH, ids=repr)
def test_another_class_gives_its_weights_and_only_state_that_means_the_same(loader):
    shapes = {"W": (2, 3)}
    for saver in ONE_OF_EACH:
        (params, opt), (other, new) = run(saver.build, 2, shapes), run(loader.build, 0, shapes)
        fresh = bits(loader.build(params).state_dict()["state"])
        new.load(saved(opt), strict=False)
        assert bits(other) == bits(params)
        state = new.state_dict()["state"]
        if saver.cls in {loader.cls, *TAKES.get(loader.cls, ())}:
            first = next(iter(slots_of(state["W"])))
            assert state["W"]["count"] == 2, saver
            assert bits(state["W"][first]) == bits(opt.state_dict()["state"]["W"][first])
        else:
            assert bits(state) == fresh, saver


def test_a_damaged_file_changes_nothing_without_strict_either():
    params, opt = run(steps=2)
    data = saved(opt).getvalue().replace(params["b"].tobytes() + b"PK", bytes(12) + b"PK")
    loader = run(fo.SGD)
    with refused(ValueError, "truncated or damaged", loader):
        loader[1].load(io.BytesIO(data), strict=False)
