"""The adapter's state through `torch.distributed.checkpoint`, in one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from adapter_pair import (
    DENSE,
    Pair,
    assert_same_bits,
    every_case,
    parameters,
    run,
    snapshot,
    torch_class,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fastoptim.torch as ft

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(cls, order="ab", **options):
    model = torch.nn.ParameterDict(zip("ab", parameters([(4, 3)] * 2), strict=True))
    return model, cls([(name, model[name]) for name in order], **options)


def through_a_checkpoint(source, target, folder, planner=None, **options):
    options = StateDictOptions(**options)
    dcp.save(get_optimizer_state_dict(*source, options=options), checkpoint_id=folder)
    template = get_optimizer_state_dict(*target, options=options)
    dcp.load(template, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(*target, template, options=options)
    target[0].load_state_dict(source[0].state_dict())


@every_case
def test_without_extra_keywords_the_keys_are_torchs(name, options):
    ours, theirs = (optimizer.state_dict() for optimizer in Pair(name, options).run(1))
    for_lion = {"foreach": None, "fused": None} if name == "Lion" else {}
    assert ours["param_groups"] == [theirs["param_groups"][0] | for_lion]
    assert {i: set(s) for i, s in ours["state"].items()} == {
        i: set(s) for i, s in theirs["state"].items()
    }


@pytest.mark.parametrize("name", sorted(set(DENSE) - {"Lion"}))
@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_goes_from_torch_and_back(name, flatten, tmp_path):
    options = {"momentum": 0.9} if name == "SGD" else {}
    source = build(torch_class(name), lr=0.1, **options)
    for i, cls in enumerate((getattr(ft, name), torch_class(name))):
        target = build(cls, **options)
        run(source[1], 2)
        through_a_checkpoint(
            source, target, tmp_path / str(i), flatten_optimizer_state_dict=flatten
        )
        ends = (snapshot(run(optimizer, 2)) for _, optimizer in (source, target))
        torch.testing.assert_close(*ends, rtol=1e-6, atol=1e-8, check_dtype=False)
        source = target


@pytest.mark.parametrize("options", [{}, {"rowwise": True}])
def test_adagrads_average_comes_from_a_distributed_checkpoint(options, tmp_path):
    source, target = (build(ft.Adagrad, ema=0.9, **options) for _ in range(2))
    run(source[1], 3)
    through_a_checkpoint(source, target, tmp_path)
    assert_same_bits(*(snapshot(run(optimizer, 2)) for _, optimizer in (source, target)))


def test_adagrad_with_an_average_shares_its_sums_before_a_step():
    _, optimizer = build(ft.Adagrad, ema=0.9)
    optimizer.share_memory()
    assert [state["sum"].is_shared() for state in run(optimizer, 1).state.values()] == [True] * 2


def test_extra_keywords_in_a_distributed_checkpoint(tmp_path):
    source, target = build(torch.optim.AdamW), build(ft.AdamW, clip_norm=0.5)
    run(source[1], 2)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    through_a_checkpoint(source, target, tmp_path / "torch", partial)
    assert_same_bits(snapshot(target[1]), snapshot(source[1]))

    again = build(ft.AdamW, clip_norm=9.0)
    through_a_checkpoint(target, again, tmp_path / "ours")
    assert again[1].param_groups[0]["clip_norm"] == 0.5


def test_a_distributed_checkpoint_of_another_order(tmp_path):
    source, target = build(ft.AdamW), build(ft.AdamW, order="ba")
    run(source[1], 2)
    through_a_checkpoint(source, target, tmp_path)
    assert_same_bits(*({n: o.state[model[n]] for n in "ab"} for model, o in (source, target)))
    assert target[1].param_groups[0]["param_names"] == ["b", "a"]
