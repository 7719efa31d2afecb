"""Assigning `params` and `groups`, and frozen parameters. test_stateful.py mixes them at random."""

import copy
import pickle

import numpy as np
import pytest
from observing import bits, refused, saved, traced_memory
from optimizer_table import each_class, slots_of

import fastoptim as fo

FROZEN = fo.Group("base/*", frozen=True)


def model():
    return {"base": {"W": np.ones((3, 2)), "b": np.ones(2)}, "head": np.ones((2, 2))}


def train(opt, steps=3):
    params = opt.params
    for _ in range(steps):
        base = {name: np.sin(p) for name, p in params["base"].items()}
        opt.step({"base": base, "head": np.cos(params["head"])})


def state(opt):
    return opt.state_dict()["state"]


@pytest.mark.parametrize("base", [{"base": None}, {"base": "text"}, {"base": {"W": np.nan}}, {}])
def test_a_frozen_parameter_has_no_update_state_or_share_in_the_norm(base):
    params = model()
    groups = [fo.Group("*/b", weight_decay=0), FROZEN]
    opt = fo.AdamW(params, groups=groups, clip_norm=9, ema=0.9)
    report = opt.step({**base, "head": np.full((2, 2), 2)}, report=True)
    with opt.averaged():
        assert bits(params["base"]) == bits(model()["base"])
    assert (opt.grad_norm, list(report), slots_of(state(opt)["base/b"])) == (4, ["head"], {})
    with refused(ValueError, "gradient 'head' is missing", opt):
        opt.step(base)


def test_a_group_can_exempt_a_parameter_from_a_later_freeze():
    params = model()
    train(fo.SGD(params, groups=[fo.Group("*/b", frozen=False), fo.Group("*", frozen=True)]))
    assert [(p == 1).all() for p in (*params["base"].values(), params["head"])] == [1, 0, 1]


@each_class
@pytest.mark.parametrize("trained_first", [False, True])
def test_a_freeze_equals_steps_without_a_gradient_across_a_checkpoint(variant, trained_first):
    opt, twin = (variant.build(model(), lr=0.1, ema=0.9) for _ in range(2))
    for run in (opt, twin):
        train(run, 3 * trained_first)
    opt.groups = [FROZEN]
    for _ in range(3):
        opt.step({"base": model()["base"], "head": np.ones((2, 2))})
        twin.step({"base": None, "head": np.ones((2, 2))})

    file = saved(opt)
    resumed = variant.build(model(), ema=0.9)
    train(resumed, 2 * (not trained_first))  # It has state where the file has none, or the reverse.
    resumed.groups = [FROZEN]
    resumed.params["base"] = resumed.params.pop("base")  # The order of a dict means nothing.
    resumed.load(file)
    train(twin)
    for run in (opt, resumed, pickle.loads(pickle.dumps(opt))):
        run.groups = None
        train(run)
        assert bits([run.params, run]) == bits([twin.params, opt])

    assert bits(state(opt)) == bits(state(twin))


@each_class
def test_added_and_dropped_parameters_leave_the_others_alone(variant):
    a, b, a_alone, b_alone = np.ones((4, 3, 2))
    opt, first, second = (
        variant.build({"a": a, "old": np.ones(1)}),
        *map(variant.build, (a_alone, b_alone)),
    )
    g = np.arange(6.0).reshape(3, 2)
    opt.step({"a": g, "old": [1]})
    first.step(g)
    opt.params = {"b": b, "a": a}
    opt.step({"a": -g, "b": g})
    first.step(-g)
    second.step(g)
    assert bits([a, b, state(opt)]) == bits(
        [a_alone, b_alone, {"a": state(first)[""], "b": state(second)[""]}]
    )
    assert opt.step_count == 2


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("width", [3, 70])
def test_a_table_that_grew_goes_on_as_one_that_was_always_tall(state_dtype, width):
    rng = np.random.default_rng(0)
    tall = rng.normal(size=(9, width)).astype(np.float32)
    options = {"lr": 0.1, "initial_accumulator_value": 2, "ema": 0.9, "state_dtype": state_dtype}
    opt, twin = fo.Adagrad(tall[:5].copy(), **options), fo.Adagrad(tall.copy(), **options)
    for height in (5, 5, 9, 9):
        opt.params = np.concatenate([opt.params, tall[len(opt.params) : height]])
        g = fo.Rows([1, height - 1], 3 + rng.normal(size=(2, width)))
        opt.step(g)
        twin.step(g)
    with opt.averaged(), twin.averaged():
        np.testing.assert_allclose(opt.params, twin.params, atol=5e-3 if state_dtype else 1e-6)


def test_large_state_is_not_copied_by_a_change_and_is_freed_with_its_parameter():
    params = {name: np.zeros(2**21, np.float32) for name in "ab"}
    with traced_memory() as memory:
        opt = fo.Momentum(params, lr=1, beta=0.5)
        opt.step({"a": fo.Rows([0], [1]), "b": None})
        opt.groups = [fo.Group("b", lr=0.5)]
        opt.params = {"a": params["a"]}
    assert memory.peak < 2.2 * params["a"].nbytes
    assert memory.held < 1.2 * params["a"].nbytes
    opt.step({"a": fo.Rows([0], [0])})
    assert params["a"][0] == -0.75


def test_groups_and_rates_reach_new_parameters():
    groups = [fo.Group(lambda name, p: p.ndim == 1, lr_scale=0.5), fo.Group("old", lr=9)]
    opt = fo.SGD({"old": np.zeros(1)}, lr=1, groups=groups)
    opt.lr_scale = 2
    pickled = pickle.loads(pickle.dumps(opt))
    for run in (opt, copy.deepcopy(opt)):
        run.params = {"vector": np.zeros(1), "matrix": np.zeros((1, 1))}
        run.step({"vector": [1], "matrix": [[1]]})
        assert [p.item() for p in run.params.values()] == [-1, -2]
    with refused(RuntimeError, "was not pickled", pickled):
        pickled.params = opt.params
    pickled.groups = groups
    pickled.params = opt.params


@pytest.mark.parametrize(
    ("groups", "kind", "message"),
    [
        ([FROZEN, fo.Group("head", eps=-1)], ValueError, "eps must be"),
        ([FROZEN, fo.Group("head", lr=-1)], ValueError, "lr must be"),
        ([FROZEN, fo.Group("tail", eps=1)], ValueError, "matches no parameter"),
        ([FROZEN, fo.Group("head", freeze=True)], TypeError, "'freeze', which Adam does not take"),
        ([fo.Group("head", frozen="no")], TypeError, "frozen must be True or False"),
        ([fo.Group("head", amsgrad=True)], ValueError, "state that is kept for parameter 'head'"),
    ],
)
def test_bad_groups_change_nothing(groups, kind, message):
    opt, twin = fo.Adam(model()), fo.Adam(model())
    train(opt)
    with refused(kind, message, opt):
        opt.groups = groups
    train(opt)
    train(twin, 6)
    assert (opt.groups, bits([opt.params, opt])) == ((), bits([twin.params, twin]))


def test_a_parameter_without_updates_may_still_change_its_state():
    opt = fo.Muon(model())
    train(opt)
    opt.params = opt.params | {"table": np.ones((4, 2))}
    opt.groups = [fo.Group("table", adamw=True)]
    assert list(state(opt)["table"]) == ["count", "m", "v"]


def test_a_group_cannot_be_edited():
    betas = [0.5, 0.5]
    opt = fo.Adam(model(), groups=[fo.Group("head", betas=betas)])
    (group,) = opt.groups
    betas[0] = 0.1
    with pytest.raises(TypeError):
        group.overrides["lr"] = 1
    for name in ("select", "frozen"):
        with pytest.raises(AttributeError, match="assign new groups"):
            setattr(group, name, True)
    assert repr(group) == "Group('head', betas=(0.5, 0.5))"


def test_nothing_changes_inside_or_under_a_block_of_averages():
    opt = fo.SGD(model(), ema=0.5)
    with opt.averaged(), refused(RuntimeError, "cannot assign groups inside", opt):
        opt.groups = [FROZEN]
    stale = opt.averaged()
    opt.groups = [FROZEN]
    with pytest.raises(RuntimeError, match="assigned after this call began"), stale:
        pass


def test_a_schedule_that_changes_the_groups_cannot_make_a_step_use_the_old_ones():
    def schedule(k):
        opt.groups = [FROZEN]
        return 1.0

    opt = fo.SGD(model(), lr=schedule)
    with refused(RuntimeError, "nothing was updated", opt.params):
        train(opt)
