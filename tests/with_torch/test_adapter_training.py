"""The replacements follow torch's optimizers through what a training loop does."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from adapter_pair import (
    CLASSES,
    DENSE,
    Pair,
    assert_same_bits,
    every_case,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import fastoptim as fo
import fastoptim.torch as ft

EXTRAS = dict.fromkeys(["clip_norm", "clip_value", "ema", "state_dtype"])
EXTRAS |= {"nonfinite": "propagate", "seed": 0}


def test_every_rule_has_a_class_for_torch():
    assert set(fo.optimizers.__all__) - {"Optimizer", "Momentum"} < set(ft.__all__)


@pytest.mark.parametrize("name", sorted(set(CLASSES) - {"Lion"}))
def test_signature_and_defaults_are_torchs(name):
    ours, theirs = (getattr(module, name) for module in (ft, torch.optim))
    declared = [p for p in inspect.signature(ours).parameters.values() if p.name != "rowwise"]
    assert declared[:-6] == list(inspect.signature(theirs).parameters.values())
    assert {p.name: p.default for p in declared[-6:]} == EXTRAS
    assert isinstance(ours(parameters()), theirs)
    assert ours(parameters(), 0.5).defaults == theirs(parameters(), 0.5).defaults


@every_case
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
def test_follows_torch(name, options, dtype, tolerance):
    Pair(name, options, lambda: parameters(dtype=dtype)).run(25).check(tolerance)


@pytest.mark.parametrize("name", DENSE)
def test_late_and_missing_gradients(name):
    pair = Pair(name, {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {})
    for step in range(9):
        for optimizer in pair:
            give_gradients(optimizer, step)
            for i, p in enumerate(params_of(optimizer)):
                if step < 2 * i or step == 5:
                    p.grad = None
            optimizer.step()
        pair.check()


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "SGD"])
def test_groups_are_read_afresh_and_can_be_added(name):
    def start_new_sums():
        """The Adagrad of torch 2.10 makes state only in its constructor."""
        for p in params_of(pair.theirs) if name == "Adagrad" else ():
            start = {"step": torch.tensor(0.0), "sum": torch.zeros_like(p)}
            pair.theirs.state.setdefault(p, start)

    pair = Pair(name).run(2)
    for optimizer in pair:
        optimizer.add_param_group({"params": parameters([(4,)]), "lr": 0.3, "weight_decay": 0.2})
    start_new_sums()
    pair.run(2)
    for optimizer in pair:
        optimizer.param_groups[0].update(lr=0.05, maximize=True, weight_decay=np.float32(0.5))
        optimizer.param_groups[1]["params"] += parameters([(2, 2)])
    start_new_sums()
    pair.run(2).check()


def test_hyperparameters_changed_in_place():
    ours, theirs = pair = Pair("AdamW")
    lr, beta1, decay = torch.tensor([0.5]), torch.tensor(0.5), np.array(0.5)
    betas = [beta1, 0.75]
    ours.param_groups[0].update(lr=lr, betas=betas, weight_decay=decay)
    for value in (0.5, 0.25, 0.125):
        lr.fill_(value), beta1.fill_(value), decay.fill(value)
        betas[1] = 1 - value
        ours.param_groups[0]["betas"] = tuple(betas) if value == 0.125 else betas
        theirs.param_groups[0].update(lr=value, betas=(value, 1 - value), weight_decay=value)
        pair.run(2).check()


def test_tensor_hyperparameters_in_the_constructor():
    betas = (torch.tensor(0.5), torch.tensor(0.75))
    ours = ft.Adam(parameters(), lr=torch.tensor(0.25), betas=betas)
    plain = ft.Adam(parameters(), lr=0.25, betas=(0.5, 0.75))
    assert_same_bits(snapshot(run(ours, 3)), snapshot(run(plain, 3)))


SCHEDULERS = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=13),
    "one_cycle_to_no_momentum": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20, base_momentum=0.0),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=3),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda k: k % 3),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("name", ["SGD", "RMSprop", "AdamW", "NAdam", "Lion"])
def test_schedulers(name, scheduler):
    pair = Pair(name)
    schedulers = [SCHEDULERS[scheduler](optimizer) for optimizer in pair]
    for _ in range(12):
        pair.run(1)
        for each in schedulers:
            each.step()
    pair.check()


def test_a_schedule_may_end_a_rounding_error_below_zero():
    pair = Pair("SGD")
    schedulers = [lr_scheduler.LinearLR(o, 0.3, end_factor=0.0, total_iters=3) for o in pair]
    for _ in range(5):
        pair.run(1)
        for each in schedulers:
            each.step()
    assert pair.ours.param_groups[0]["lr"] < 0
    pair.check()


@pytest.mark.parametrize("options", [{"dampening": 0.5}, {"nesterov": True}])
def test_momentum_switched_on_and_off(options):
    pair = Pair("SGD", {"momentum": 0.9, **options})
    for momentum in (0, 0.9, 0, 0.5):
        for optimizer in pair:
            optimizer.param_groups[0]["momentum"] = momentum
        pair.run(2).check()


@pytest.mark.parametrize(
    ("name", "change", "key"),
    [
        ("RMSprop", {"momentum": 0.9}, "momentum_buffer"),
        ("RMSprop", {"centered": True}, "grad_avg"),
        ("Adam", {"amsgrad": True}, "max_exp_avg_sq"),
    ],
)
def test_an_option_switched_on_starts_its_state_at_zero(name, change, key):
    pair = Pair(name).run(2)
    for optimizer in pair:
        optimizer.param_groups[0].update(change)
    for p, state in pair.theirs.state.items():  # torch would raise KeyError
        state[key] = torch.zeros_like(p)
    pair.run(3).check()


@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "Adam", "Adamax", "NAdam", "RAdam"])
def test_zero_epsilon(name):
    Pair(name, {"eps": 0.0}).run(8).check()


def test_state_that_the_user_resets_or_replaces():
    pair = Pair("Adam").run(3)
    for optimizer in pair:
        first, second, *_ = params_of(optimizer)
        del optimizer.state[first]
        optimizer.state[second]["exp_avg"] = torch.ones_like(second)
    pair.ours.state[params_of(pair.ours)[1]]["step"] = torch.tensor(3)
    pair.run(3).check()


def test_closure_has_gradients_under_no_grad():
    (p,) = parameters([(3,)])
    optimizer, start = ft.SGD([p], lr=0.25), p.detach().clone()

    def closure():
        loss = p.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure=closure) == start.square().sum()
        assert not torch.is_grad_enabled()
    assert_same_bits(p.detach(), start / 2)
    assert optimizer.step() is None


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Lion"])
@pytest.mark.parametrize(
    "register",
    [
        lambda o, hook: o.register_step_pre_hook(hook),
        lambda o, hook: o.register_step_post_hook(hook),
        lambda o, hook: register_optimizer_step_pre_hook(hook),
        lambda o, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_hook_runs_once_a_step(name, register):
    optimizer, calls = Pair(name).ours, []
    with register(optimizer, lambda o, args, kwargs: calls.append(o)):
        run(optimizer, 2)
    run(optimizer, 1)
    assert calls == [optimizer] * 2


def test_the_profiler_sees_the_step():
    optimizer = ft.Adam(parameters())
    with warnings.catch_warnings(action="ignore"), torch.profiler.profile() as profile:
        run(optimizer, 1)
    assert [event.name for event in profile.events()].count("Optimizer.step#Adam.step") == 1


def test_a_users_subclass():
    class Halved(ft.AdamW):
        def __init__(self, params, lr):
            super().__init__(params, lr / 2, clip_norm=1.0)

    assert list(inspect.signature(Halved).parameters) == ["params", "lr"]
    plain = ft.AdamW(parameters(), 0.1, clip_norm=1.0)
    assert_same_bits(snapshot(run(Halved(parameters(), 0.2), 2)), snapshot(run(plain, 2)))


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW"])
def test_grad_scaler_unscales_and_skips(name, options):
    pair = Pair(name, make=lambda: parameters([(9,)], torch.float32), **options)
    for optimizer in pair:
        scaler, (p,) = torch.amp.GradScaler("cpu", init_scale=1024.0), params_of(optimizer)
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale((p.square() * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    pair.check(1e-6)


def test_backward_through_a_stale_graph_is_an_error():
    optimizer = ft.Adam(parameters([(3,), (3,)]))
    stepped, idle = params_of(optimizer)
    for _ in range(2):
        losses = stepped.square().sum(), idle.square().sum()
        stepped.grad, idle.grad = torch.ones_like(stepped), None
        optimizer.step()
        losses[1].backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[0].backward()


def test_inference_mode_leaves_ordinary_state():
    pair = Pair("Adam")
    with torch.inference_mode():
        run(pair.ours, 1)
    run(pair.theirs, 1)
    assert not any(t.is_inference() for s in pair.ours.state.values() for t in s.values())
    pair.run(2).check()


@pytest.mark.filterwarnings("ignore")  # dynamo's own
def test_torch_compile_around_the_loop():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def iteration(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    compiled, x = torch.compile(iteration, backend="aot_eager"), torch.randn(6, 4).double()
    mine, plain = network(), network()
    ours, theirs = ft.AdamW(mine.parameters()), torch.optim.AdamW(plain.parameters())
    for lr in (0.1, 0.05, 0.02):
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = lr
        compiled(mine, ours, x)
        iteration(plain, theirs, x)
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))
