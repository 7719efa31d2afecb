"""State dicts to and from torch's optimizers, and copies."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from adapter_pair import (
    CLASSES,
    Pair,
    assert_same_bits,
    every_case,
    parameters,
    params_of,
    run,
    snapshot,
    through_a_file,
)
from torch.nn import Parameter

import fastoptim.torch as ft


def resumed(cls, optimizer, **options):
    fresh = cls([Parameter(p.detach().clone()) for p in params_of(optimizer)], **options)
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fresh


@every_case
def test_both_ways_with_torch(name, options):
    classes = [type(optimizer) for optimizer in Pair(name)]
    takes = inspect.signature(classes[1]).parameters
    for flavour in [{}] + [{k: True} for k in ("foreach", "fused") if k in takes]:
        if name == "Adagrad":  # torch reads this one from its defaults
            options = options | {"initial_accumulator_value": 0.0}
        pair = Pair(name, options | flavour, lambda: parameters([(5, 7), (33,)])).run(4)
        unbroken = snapshot(run(copy.deepcopy(pair.theirs), 4, start=4))
        for cls, other in zip(classes, (pair.theirs, pair.ours), strict=True):
            continued = snapshot(run(resumed(cls, other), 4, start=4))
            torch.testing.assert_close(continued, unbroken, rtol=1e-6, atol=1e-8, check_dtype=False)


@every_case
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        (torch.float64, None),
        (torch.bfloat16, None),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, "bfloat16"),
    ],
)
def test_a_resumed_run_has_the_same_bits(name, options, dtype, state_dtype):
    cls = getattr(ft, name)
    unbroken = run(cls(parameters(dtype=dtype), **options, state_dtype=state_dtype, seed=7), 3)
    fresh = resumed(cls, unbroken)
    assert_same_bits(snapshot(fresh), snapshot(unbroken))
    assert_same_bits(snapshot(run(fresh, 3, start=3)), snapshot(run(unbroken, 3, start=3)))


def test_extra_keywords_outlive_torchs_dict_and_come_with_ours():
    extras = {"clip_norm": 0.5, "nonfinite": "skip", "state_dtype": "bfloat16", "seed": 3}
    ours = resumed(ft.Adam, run(torch.optim.Adam(parameters()), 2), **extras)
    assert ours.param_groups[0].items() >= extras.items()
    assert {state["exp_avg"].dtype for state in ours.state.values()} == {torch.bfloat16}

    again = resumed(ft.Adam, run(resumed(torch.optim.Adam, ours), 1))
    again.add_param_group({"params": parameters()})
    assert again.param_groups[0].items() >= extras.items()
    assert again.param_groups[1]["clip_norm"] == 0.5


def test_numpy_scalars_as_extras_load_with_weights_only():
    optimizer = ft.Adam(parameters(), clip_norm=np.float32(2), seed=np.int64(1))
    assert resumed(ft.Adam, optimizer).param_groups[0]["clip_norm"] == 2


def test_torchs_bfloat16_state_is_widened():
    theirs = run(torch.optim.NAdam(parameters(dtype=torch.bfloat16)), 2)
    ours = resumed(ft.NAdam, theirs)
    assert {state["exp_avg"].dtype for state in ours.state.values()} == {torch.float32}
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), rtol=0, atol=0, check_dtype=False)


def test_a_loaded_state_is_independent():
    source, target = run(ft.NAdam(parameters()), 2), ft.NAdam(parameters())
    before = snapshot(source)
    target.load_state_dict(source.state_dict())
    run(target, 1)
    assert_same_bits(snapshot(source), before)


def test_old_checkpoints_with_plain_counts_and_absent_buffers():
    for name, options, old in [
        ("NAdam", {}, {"step": 2, "mu_product": 0.25}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}, {"momentum_buffer": None}),
    ]:
        pair = Pair(name, options).run(2)
        for optimizer in pair:
            saved = copy.deepcopy(optimizer.state_dict())
            del saved["param_groups"][0]["maximize"]
            for state in saved["state"].values():
                state.update(old)
            optimizer.load_state_dict(saved)
        pair.run(2).check()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: torch.optim.SGD(parameters(), momentum=0.9), "no 'betas'.*not that of Adam"),
        (lambda: torch.optim.Adamax(parameters()), "has 'exp_inf', so it is not that of Adam"),
        (lambda: torch.optim.Adam(parameters([(5, 7), (33,), (), (2,)])), r"\[0\]\[3\]' has shape"),
        (lambda: ft.LAMB(parameters()), "groups are LAMB's, so it is not that of Adam"),
        (lambda: torch.optim.Adam(parameters([(5, 7)])), "doesn't match the size"),
    ],
)
def test_a_dict_that_does_not_fit_changes_nothing(other, message):
    pair = Pair("Adam", {"lr": 0.1}).run(2)
    with pytest.raises(ValueError, match=message):
        pair.ours.load_state_dict(run(other(), 1).state_dict())
    pair.run(2).check()


@pytest.mark.parametrize("name", ["AdamW", "RAdam", "SparseAdam"])
def test_lamb_exchanges_no_state_with_the_rules_that_have_its_keys(name):
    lamb, other = ft.LAMB(parameters()), getattr(ft, name)(parameters())
    for source, target in (lamb, other), (other, lamb):
        with pytest.raises(ValueError, match=f"not that of {type(target).__name__}"):
            target.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("step", torch.Tensor.neg_, "not one number of at least 0"),
        ("step", lambda x: x.fill_(torch.nan), "not one number of at least 0"),
        ("exp_avg", lambda x: x.untyped_storage().resize_(34 * 8), "storage is missing"),
        ("exp_avg", lambda x: x.resize_(35), r"has \(35,\), where"),
    ],
)
@pytest.mark.parametrize("layout", [torch.Tensor.detach, torch.Tensor.t])
def test_one_spoiled_tensor_in_a_usual_state_is_refused(key, spoil, message, layout):
    optimizer = run(ft.Adam([layout(p.detach()) for p in parameters([(5, 7)])]), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    spoil(saved["state"][0][key])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)


def test_load_hooks_see_the_real_state():
    optimizer, seen = run(ft.Adam(parameters([(2,)])), 1), []

    def restart_count(_, saved):
        return saved | {"state": {0: saved["state"][0] | {"step": 10}}}

    optimizer.register_load_state_dict_pre_hook(restart_count)
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.extend(int(state["step"]) for state in o.state.values())
    )
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [10, 10]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
@pytest.mark.parametrize("name", CLASSES)
def test_copies_work_and_are_independent(name, clone):
    original = getattr(ft, name)(parameters(dtype=torch.bfloat16), clip_norm=1.0, seed=5)
    twin = clone(run(original, 2))
    before = snapshot(original)
    run(twin, 2)
    assert_same_bits(snapshot(original), before)
    assert_same_bits(snapshot(twin), snapshot(run(original, 2)))


def test_loading_does_not_turn_an_option_off():
    extras = {"clip_norm": 0.5, "nonfinite": "skip", "state_dtype": "bfloat16", "seed": 3}
    loaded = resumed(ft.Adam, ft.Adam(parameters(), clip_norm=None), **extras)
    assert_same_bits(snapshot(run(loaded, 2)), snapshot(run(ft.Adam(parameters(), **extras), 2)))
    assert loaded.param_groups[0].items() >= extras.items()


def test_a_group_that_asks_for_full_state_gets_it_from_an_int8_run():
    saved = run(ft.Adam([{"params": p} for p in parameters([(3,)] * 2)], state_dtype="int8"), 2)
    first, second = parameters([(3,)] * 2)
    loaded = ft.Adam([{"params": first, "state_dtype": None}, {"params": second}])
    loaded.load_state_dict(saved.state_dict())
    dtypes = [state["exp_avg"].dtype for state in run(loaded, 1).state.values()]
    assert dtypes == [torch.float64, torch.int8]


@pytest.mark.parametrize("count", [-1, "three", torch.nan, torch.ones(2)])
def test_a_count_that_is_not_one_changes_nothing(count):
    pair = Pair("Adam").run(2)
    saved = run(ft.Adam(parameters(), lr=0.5), 1).state_dict()
    saved["state"][3]["step"] = count
    with pytest.raises(ValueError, match=r"'step' that is not one number.*nothing was loaded"):
        pair.ours.load_state_dict(saved)
    pair.run(2).check()


def named(*groups, cls=ft.Adam):
    """Each group is a string of names. All parameters have one shape, and each group its rate."""
    tensors = iter(parameters([(3,)] * 4))
    groups = [names.split() for names in groups]
    return cls([{"params": [(n, next(tensors)) for n in g], "lr": len(g)} for g in groups])


def states_in_order(optimizer):
    return [optimizer.state[p] for p in params_of(optimizer)]


@pytest.mark.parametrize("saver", [ft.Adam, torch.optim.Adam])
@pytest.mark.parametrize(
    ("saved", "ours", "order"),
    [
        (["a b c"], ["c a b"], [2, 0, 1]),
        (["module.a module.b"], ["_orig_mod.b _orig_mod.a"], [1, 0]),
        (["a b", "c"], ["c", "b a"], [2, 1, 0]),
        (["a b", "c"], ["a c", "b"], [0, 2, 1]),
        (["a b c"], ["a y z"], [0, 1, 2]),
        (["a b", "a b"], ["a b", "a b"], [0, 1, 2, 3]),
    ],
)
def test_state_goes_to_the_parameter_of_its_name(saver, saved, ours, order):
    source, target = run(named(*saved, cls=saver), 2), named(*ours)
    for group in target.param_groups:
        group["lr"] = 0.0
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_same_bits(states_in_order(target), [states_in_order(source)[i] for i in order])
    assert [" ".join(group["param_names"]) for group in target.param_groups] == ours
    assert [group["lr"] for group in target.param_groups] == [len(g.split()) for g in ours]


@pytest.mark.parametrize(("saved", "ours"), [("a b c", "b a z"), ("a a b", "a b a")])
def test_names_that_do_not_tell_where_state_goes_are_refused(saved, ours):
    target = named(ours)
    with pytest.raises(ValueError, match=r"'b' at another position.*nothing was loaded"):
        target.load_state_dict(run(named(saved), 1).state_dict())
    assert not target.state
