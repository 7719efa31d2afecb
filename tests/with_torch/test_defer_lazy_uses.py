"""Whatever reads or edits a lazy table or its state acts as on an ordinary twin."""

import copy
import io
import random
from functools import partial

import pytest
import torch
from adapter_pair import through_a_file
from deferred_twins import ROWS, WIDTH, assert_close, ids_of, table
from lazy_twins import RULES, Run, check_runs
from table_uses import ALIASES, COPIES, EDITS, values_of
from torch import nn

import fastoptim.torch as ft


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", ["weight", "data", "exp_avg"])
@pytest.mark.parametrize("use", [*COPIES, *EDITS])
def test_reads_and_edits(use, name):
    run = check_runs(lambda run: (COPIES | EDITS)[use](run.tensor(name)))
    assert run.waited == (use != "thread")


@pytest.mark.parametrize("name", ["weight", "data", "exp_avg"])
@pytest.mark.parametrize("use", ALIASES)
def test_an_alias_follows_later_steps(use, name):
    def scenario(run):
        alias = ALIASES[use](run.tensor(name))
        run.train()
        return values_of(alias)

    run = check_runs(scenario)
    assert run.waited == (use not in ("shared", "sent to a process")), "once the alias is gone"


@pytest.mark.parametrize("name", ["weight", "data"])
def test_a_parameter_made_from_it_is_a_true_one(name):
    check_runs(lambda run: type(nn.Parameter(run.tensor(name))))


def test_a_graph_that_is_still_alive_is_no_alias():
    def scenario(run):
        loss = run.model(ids_of(0)).sum()
        run.model.weight.detach()
        run.train()
        assert run.waits == run.ours
        return loss

    check_runs(scenario)


def test_rows_go_on_waiting_while_data_is_kept_but_not_read():
    def scenario(run):
        data = run.model.weight.data
        seen = data.device, data.shape
        run.train()
        assert run.waits == run.ours
        run.model.weight.detach()
        run.train()
        return seen, data.clone()

    assert check_runs(scenario).waited


def test_a_numpy_array_that_the_table_was_made_from_stays_current():
    array, twin = table().weight.detach().numpy().copy(), Run(False)
    run = Run(True, make=lambda: nn.Embedding.from_pretrained(torch.from_numpy(array), False))
    run.train()
    twin.train()
    assert_close(torch.from_numpy(array), twin.model.weight, 1e-9)
    assert "not lazy, because its memory is that of a file or an array" in repr(run.handle)


def keep_a_state_dict(run):
    kept = run.model.state_dict(), run.optimizer.state_dict()["state"][0]
    run.train()
    return kept[0]["weight"].clone(), kept[1]["exp_avg"].clone()


def resume_in_torch(run):
    theirs = torch.optim.AdamW(run.model.parameters())
    theirs.load_state_dict(through_a_file(run.optimizer.state_dict()))
    run.backward()
    theirs.step()
    run.optimizer.load_state_dict(theirs.state_dict())


def go_back(run):
    saved = through_a_file([run.model.state_dict(), run.optimizer.state_dict()])
    run.train()
    run.optimizer.load_state_dict(saved[1])
    run.train()
    run.model.load_state_dict(saved[0])


def go_on_with_a_copy(run, pickled=False):
    if pickled:
        torch.save([run.model, run.optimizer], file := io.BytesIO())
        run.model, run.optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        run.model, run.optimizer = copy.deepcopy([run.model, run.optimizer])


def replace_state(run):
    state = run.optimizer.state[run.model.weight]
    for key in state.keys() - {"step"}:
        state[key] = torch.full((ROWS, WIDTH), 0.01, dtype=torch.float64)


def set_the_count(run):
    for state in run.optimizer.state.values():
        state.get("step", torch.zeros(())).fill_(40)


def take_turns(run):
    other = (ft if run.ours else torch.optim).SGD(run.model.parameters(), 0.1, weight_decay=0.5)
    for optimizer in (other, other, run.optimizer, other):
        optimizer.zero_grad()
        run.backward()
        optimizer.step()


def freeze(run):
    run.optimizer.zero_grad()
    run.model.requires_grad_(False)
    seen = run.model(ids_of(1))
    run.optimizer.step()
    run.model.requires_grad_(True)
    return seen


def add_a_penalty(run):
    run.backward()
    run.model.weight.square().mean().backward()
    run.optimizer.step()


def step_before_the_backward_pass(run):
    output = run.model(ids_of(1))
    run.train()
    output.sum().backward()
    run.optimizer.step()


def look_up_most_rows(run):
    run.optimizer.zero_grad()
    run.model(torch.arange(ROWS - 9).view(-1, 1)).sin().sum().backward()
    run.optimizer.step()


def change_settings(run):
    group = run.optimizer.param_groups[0]
    group["lr"] *= 0.8
    if "betas" in group:
        group["betas"], group["eps"] = (0.9 * group["betas"][0], 0.99), 2 * group["eps"]


EVENTS = {
    "keep a state dict": keep_a_state_dict,
    "go back": go_back,
    "deepcopy": go_on_with_a_copy,
    "replace state": replace_state,
    "set the count": set_the_count,
    "clear state": lambda run: setattr(run, "optimizer", run.new_optimizer(run.model.parameters())),
    "take turns": take_turns,
    "freeze": freeze,
    "penalty": add_a_penalty,
    "late backward": step_before_the_backward_pass,
    "most rows": look_up_most_rows,
    "settings": change_settings,
    "two steps": lambda run: run.optimizer.step(),
    "micro-batch": lambda run: (run.backward(), run.optimizer.step()),
    "zeros": lambda run: (run.optimizer.zero_grad(set_to_none=False), run.optimizer.step()),
    "defer again": lambda run: (run.ours and ft.defer_gradients(run.model, lazy=True), 0)[1],
}


@pytest.mark.parametrize("event", EVENTS)
def test_events(event):
    assert check_runs(EVENTS[event]).waited


@pytest.mark.parametrize("event", [resume_in_torch, partial(go_on_with_a_copy, pickled=True)])
def test_checkpoints(event):
    check_runs(event)


def test_a_conversion():
    assert check_runs(lambda run: run.model.float().double().weight.dtype, 1e-6).waited


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    copies = [use for name, use in COPIES.items() if name != "thread"]
    aliases = [use for name, use in ALIASES.items() if name not in ("shared", "sent to a process")]

    def scenario(run):
        rng, seen, kept, waits = random.Random(seed), [], [], 0
        for _ in range(25):
            tensor, chance = rng.choice(run.everything()), rng.random()
            if chance < 0.2:
                seen.append(rng.choice(copies)(tensor))
            elif chance < 0.35:
                rng.choice([*EDITS.values()])(tensor)
            elif chance < 0.45:
                kept.append(rng.choice(aliases)(tensor))
            elif chance < 0.6:
                seen += [values_of(alias) for alias in kept]
                kept = []
            else:
                events = [x for x in EVENTS.values() if x is not keep_a_state_dict]
                seen.append(rng.choice(events)(run))
            run.train(rng.randint(1, 3))
            waits += run.waits
        assert bool(waits) == run.ours
        return seen

    # With a tiny eps, an edit of the momentum would throw weights so far that rounding decides.
    rule = [*RULES][seed % len(RULES)]
    check_runs(scenario, rule=rule, **{} if "SGD" in rule else {"eps": 0.01})


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "compiler", ["compile", "export"] + ["script", "trace"] * hasattr(torch.jit, "script")
)
def test_compiled_readers(compiler):
    def scenario(run):
        if compiler == "compile":
            compiled = torch.compile(run.model, backend="aot_eager", fullgraph=True)
        elif compiler == "export":
            compiled = torch.export.export(run.model, (ids_of(0),), strict=True).module()
        else:
            arguments = [ids_of(0)] * (compiler == "trace")
            compiled = getattr(torch.jit, compiler)(nn.Sequential(run.model), *arguments)
            run.train()
            torch.jit.save(compiled, file := io.BytesIO())
            assert_close(
                torch.jit.load(io.BytesIO(file.getvalue()))(ids_of(1)), run.model(ids_of(1)), 0
            )
        return [(compiled(ids_of(seed)), run.train())[0] for seed in range(3)]

    check_runs(scenario)


def test_native_code_that_takes_the_address_gets_an_error():
    def scenario(run):
        if run.ours:
            with pytest.raises(RuntimeError, match="Cannot access data pointer"):
                torch.utils.dlpack.to_dlpack(run.model.weight)

    check_runs(scenario)


def test_a_table_that_is_read_at_every_step_is_not_hidden():
    def scenario(run):
        for _ in range(4):
            run.model.weight.data.renorm_(2, 0, 5.0)
            run.train(1)
            assert not run.waits

    assert check_runs(scenario).waited
