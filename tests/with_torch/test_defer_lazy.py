"""With `lazy=True`, whatever reads or edits a table or its state acts as on an ordinary twin."""

import copy
import gc
import io
import random
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from deferred_twins import ROWS, WIDTH, assert_close, ids_of, table
from interrupting import interrupts
from table_uses import ALIASES, COPIES, EDITS, through_a_file, values_of
from torch import nn

import fastoptim.torch as ft
from examples import recommender
from fastoptim.torch.defer import _embedding, _waiting

RULES = {
    "SGD": {"lr": 0.1, "weight_decay": 0.1},
    "SGD with momentum": {"lr": 0.1, "momentum": 0.9},
    "Adagrad": {"lr": 0.1},
    "RMSprop": {"momentum": 0.5},
    "Adam": {"lr": 0.01},
    "AdamW": {"lr": 0.01, "weight_decay": 0.1},
}


class Run:
    """Our optimizer on a lazy table, or torch's plain one on an ordinary table."""

    def __init__(self, ours, rule="AdamW", make=table, **options):
        self.ours, self.model, self.seed = ours, make(), 0
        self.handle = ft.defer_gradients(self.model, lazy=True) if ours else None
        kind = getattr(ft if ours else torch.optim, rule.split()[0])
        self.new_optimizer = partial(kind, **RULES.get(rule, {}) | options, foreach=False)
        self.optimizer = self.new_optimizer(self.model.parameters())

    def backward(self):
        self.seed += 1
        self.model(ids_of(self.seed)).sin().sum().backward()

    def train(self, steps=2):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            if not self.ours:
                self.model.weight.grad = self.model.weight.grad.to_dense()
            self.optimizer.step()

    def tensor(self, name):
        weight = self.model.weight
        if name in ("weight", "data"):
            return weight if name == "weight" else weight.data
        return self.optimizer.state[weight][name]

    def everything(self):
        weight = self.model.weight
        state = self.optimizer.state.get(weight, {})
        return [weight, *(state[key] for key in sorted(state) if key != "step")]

    @property
    def waits(self):
        return _waiting._hidden_of(self.model.weight) is not None


def check_runs(scenario, tolerance=1e-9, **options):
    """Runs `scenario(run)` between steps of both runs, and returns ours."""
    results = []
    for ours in (False, True):
        run = Run(ours, **options)
        run.train(3)
        assert run.waits == ours
        seen = scenario(run)
        run.train(3)
        run.waited = run.waits
        results.append([seen, run.everything()])
    assert_close(results[1], results[0], tolerance)
    return run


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


def repeat_until(is_done, action):
    """For what depends on when another thread gets to run."""
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline
        action()


def test_a_table_is_not_hidden_under_another_threads_operations():
    run, done = Run(True), threading.Event()

    def read(weight):
        with torch.no_grad():
            while not done.is_set():
                assert weight.topk(3, 0).values.isfinite().all()

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read, run.model.weight)
        try:
            repeat_until(
                lambda: reader.done() or "another thread has read it" in repr(run.handle), run.train
            )
        finally:
            done.set()
        reader.result()
    run.train()
    assert not run.waits


@pytest.mark.parametrize("is_plainly_blocked", [False, True])
def test_rows_do_not_wait_while_a_thread_stays_in_an_unknown_call(is_plainly_blocked):
    def stay(started, gate):
        unknown_call = gate.acquire
        started.set()
        gate.acquire() if is_plainly_blocked else unknown_call()

    def is_staying():
        """Until it has left `started.set()`, the thread seems blocked in `threading`."""
        return any(frame.f_code is stay.__code__ for frame in sys._current_frames().values())

    def scenario(run):
        run.model.weight.detach()
        with ThreadPoolExecutor(1) as pool, (gate := threading.Lock()):
            pool.submit(stay, started := threading.Event(), gate)
            started.wait()
            repeat_until(is_staying, partial(time.sleep, 0.001))
            run.train(6)
            assert run.waits == (run.ours and is_plainly_blocked)

    assert check_runs(scenario).waited


def test_rows_wait_beside_an_idle_worker_and_one_that_waits_for_an_event():
    run, done = Run(True), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(done.wait)
            pool.submit(int).result()
            repeat_until(lambda: run.waits, run.train)
        finally:
            done.set()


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
