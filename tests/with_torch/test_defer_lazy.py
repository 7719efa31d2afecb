"""With `lazy=True`, a table trains as an ordinary twin does."""

import gc
import weakref
from functools import partial

import pytest
import torch
from deferred_twins import ROWS, WIDTH, assert_close, ids_of, table
from interrupting import interrupts
from lazy_twins import RULES, Run, check_runs
from torch import nn

import fastoptim.torch as ft
from examples import recommender
from fastoptim.torch.defer import _embedding


@pytest.mark.parametrize("rule", RULES)
def test_rows_wait_under_a_schedule_and_clipping(rule):
    def scenario(run):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 9)
        for _ in range(8):
            run.model.zero_grad(set_to_none=False)
            run.backward()
            run.backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 3.0)
            assert run.waits == run.ours
            run.optimizer.step()
            schedule.step()

    assert check_runs(scenario, rule=rule).waited


@pytest.mark.parametrize(
    ("rule", "options"),
    [("Adamax", {}), ("RAdam", {}), ("Adam", {"weight_decay": 0.1}), ("Adam", {"amsgrad": True})],
)
def test_other_rules_give_the_same_numbers(rule, options):
    runs = [Run(ours, rule, **options) for ours in (True, False)]
    for run in runs:
        run.train(4)
    assert_close(*(run.everything() for run in runs), 1e-9)


@pytest.mark.parametrize(
    "make",
    [
        partial(table, padding_idx=3, max_norm=5.0),
        partial(table, sparse=True),
        partial(table, nn.EmbeddingBag, mode="max"),
        partial(table, nn.EmbeddingBag, sparse=True),
    ],
)
def test_kinds_of_table(make):
    assert check_runs(lambda run: run.train(), make=make).waited


def test_learned_weights_of_a_bag():
    def scenario(run):
        weights = torch.ones(4, 5, dtype=torch.float64, requires_grad=True)
        run.model(ids_of(1), per_sample_weights=weights).sin().sum().backward()
        assert run.waits == run.ours
        return weights.grad

    check_runs(scenario, make=partial(table, nn.EmbeddingBag, mode="sum"))


def test_a_failed_or_skipped_step_leaves_the_table_whole():
    def scenario(run):
        for policy in ("skip", "raise") if run.ours else ():
            run.optimizer.param_groups[0]["nonfinite"] = policy
            run.optimizer.zero_grad()
            (run.model(ids_of(0)) * torch.nan).sum().backward()
            if policy == "skip":
                run.optimizer.step()
            else:
                with pytest.raises(FloatingPointError):
                    run.optimizer.step()

    assert check_runs(scenario).waited


def test_ctrl_c_leaves_the_table_whole():
    """The gradient is zero, so every row only decays."""
    run = Run(True, lr=1e-4, weight_decay=1.0)

    def iterate():
        for _ in range(3):
            run.optimizer.zero_grad()
            (0 * run.model(ids_of(0))).sum().backward()
            run.optimizer.step()
        run.model.weight.detach()

    iterate()
    for _ in interrupts(iterate):
        expected = table().weight * (1 - 1e-4) ** run.tensor("step").item()
        assert_close(run.model.weight, expected, 1e-9)


@pytest.mark.parametrize("bad", [ROWS, -1])
def test_an_id_out_of_range_is_torchs_error(bad):
    def scenario(run):
        with pytest.raises(IndexError, match="index out of range in self"):
            run.model(torch.tensor([1, bad]))

    check_runs(scenario)


def test_a_step_between_the_passes_is_noticed_where_torch_notices_it():
    run = Run(True, make=partial(table, nn.EmbeddingBag, mode="sum"))
    run.train()
    weights = torch.ones(4, 5, dtype=torch.float64, requires_grad=True)
    output = run.model(ids_of(0), per_sample_weights=weights)
    run.train()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_remove():
    def scenario(run):
        if run.ours:
            assert repr(run.handle).splitlines()[1].endswith(f"({ROWS}, {WIDTH}), lazy")
            run.handle.remove()
        assert not run.waits

    assert not check_runs(scenario).waited


def test_a_dropped_run_frees_its_memory_without_the_garbage_collector():
    run = Run(True)
    memory = weakref.ref(run.model.weight.untyped_storage())
    run.train(3)
    assert run.waits
    gc.disable()
    try:
        del run
        assert memory() is None
    finally:
        gc.enable()


def test_the_example_trains_as_torch_does(monkeypatch):
    for name, value in {"USERS": 20_000, "ITEMS": 20_000, "STEPS": 20}.items():
        monkeypatch.setattr(recommender, name, value)
    results = []
    for ours in (True, False):
        model, batches, _ = recommender.new_run()
        results.append([*recommender.train(model.double(), batches, ours).values()])
    assert_close(*results, 1e-9)


def test_lazy_is_a_flag():
    with pytest.raises(TypeError, match="lazy"):
        ft.defer_gradients(table(), lazy="no")


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_gradient_is_deferred_only_while_its_steps_move_every_row(kind, monkeypatch):
    monkeypatch.setattr(_embedding, "SMALLEST_SPARSE_GRADIENT", ROWS)
    runs = [Run(ours, "Adagrad", partial(table, kind, sparse=True)) for ours in (True, False)]
    for run in runs:
        run.train(3)
    assert type(runs[0].model.weight.grad) is torch.Tensor
    for run in runs:
        run.optimizer = (ft if run.ours else torch.optim).AdamW(run.model.parameters())
        run.train(3)
    assert runs[0].waits
    assert_close(*(run.everything() for run in runs), 1e-9)
