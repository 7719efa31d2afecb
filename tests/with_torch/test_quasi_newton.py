"""`fastoptim.torch.LBFGS` and `BFGS` beside `torch.optim.LBFGS`."""

import copy
import inspect
import io
import math

import pytest
import torch
from doc_pages import run_recipe
from torch.testing import assert_close

from fastoptim.torch import BFGS, LBFGS

WOLFE = {"line_search_fn": "strong_wolfe"}
SEARCHING = [(LBFGS, WOLFE), (BFGS, {})]


class Fit:
    """A small regression, with a parameter that gets no gradient."""

    def __init__(self, cls, dtype=torch.float64, batches=1, **options):
        torch.manual_seed(0)
        self.x, self.y = torch.randn(batches, 40, 5).to(dtype), torch.randn(40, 3).to(dtype)
        self.params = [torch.randn(3, 5).to(dtype).T, torch.ones(3, dtype=dtype)]
        if cls is torch.optim.LBFGS:  # It refuses a gradient that is not contiguous.
            self.params[0] = self.params[0].contiguous()
        self.params = [p.requires_grad_() for p in (*self.params, torch.ones(2, dtype=dtype))]
        self.optimizer, self.calls, self.batch = cls(self.params, **options), 0, 0

    def loss(self):
        hidden = self.x[self.batch % len(self.x)] @ self.params[0] + self.params[1]
        return (hidden + 0.3 * hidden.real.tanh() - self.y).abs().square().mean()

    def closure(self):
        self.calls += 1
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        return loss

    def step(self):
        loss = self.optimizer.step(self.closure)
        self.batch += 1
        return loss

    def take_over(self, other):
        torch.save(other.optimizer.state_dict(), file := io.BytesIO())
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        self.batch = other.batch
        with torch.no_grad():
            torch._foreach_copy_(self.params, other.params)


def test_it_has_torchs_signature_and_type():
    ours, theirs = (inspect.signature(c).parameters.values() for c in (LBFGS, torch.optim.LBFGS))
    assert [(p.name, p.default) for p in ours][: len(theirs)] == [
        (p.name, p.default) for p in theirs
    ]
    assert isinstance(Fit(LBFGS).optimizer, torch.optim.LBFGS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.3, "max_iter": 4, "history_size": 3},
        {"lr": torch.tensor(0.5), "max_iter": 1},
        {"max_iter": 9, "max_eval": 3, "batches": 3, "lr": 0.2},
        {"tolerance_change": 1e-2, "batches": 2, "lr": 0.5},
        {"tolerance_grad": 0.05},
        {"dtype": torch.complex128, "max_iter": 3},
        {"dtype": torch.float32, "max_iter": 2, "lr": 0.5},
    ],
    ids=str,
)
def test_without_a_search_it_has_torchs_iterates(options):
    ours, theirs = Fit(LBFGS, **options), Fit(torch.optim.LBFGS, **options)
    for _ in range(5):
        assert_close(ours.step(), theirs.step())
        assert_close(ours.params, theirs.params)
        assert ours.calls == theirs.calls
    found, expected = (fit.optimizer.state[fit.optimizer._params[0]] for fit in (ours, theirs))
    for key in "n_iter", "func_evals", "old_dirs", "old_stps", "d", "prev_flat_grad":
        assert_close(found[key], expected[key])


def test_a_closure_may_clamp_the_weights():
    fits = Fit(LBFGS, max_iter=4, lr=0.5), Fit(torch.optim.LBFGS, max_iter=4, lr=0.5)
    for fit in fits * 2:
        fit.optimizer.step(lambda f=fit: (f.params[0].data.clamp_(-0.3, 1), f.closure())[1])
    assert_close(fits[0].params, fits[1].params)


@pytest.mark.parametrize("classes", [(LBFGS, torch.optim.LBFGS), (torch.optim.LBFGS, LBFGS)])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_state_dicts_go_both_ways(classes, search):
    first, second = (
        Fit(classes[0], max_iter=4, history_size=3, line_search_fn=search),
        Fit(classes[1]),
    )
    first.step()
    second.take_over(first)
    for fit in first, second:
        fit.optimizer.param_groups[0].update(line_search_fn=None, lr=0.5)
        fit.step()
    assert_close(second.params, first.params)


@pytest.mark.parametrize(("cls", "options"), [(LBFGS, {"lr": 0.5}), *SEARCHING])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_resumed_or_copied_run_equals_an_unbroken_one(cls, options, dtype):
    fit, resumed = Fit(cls, dtype, max_iter=3, **options), Fit(cls, dtype)
    fit.step()
    resumed.take_over(fit)
    runs = fit, resumed, copy.deepcopy(fit)
    for run in runs * 2:
        run.step()
    for run in runs[1:]:
        assert_close(run.params, fit.params, rtol=0, atol=0)


@pytest.mark.parametrize(("cls", "options"), SEARCHING)
@pytest.mark.parametrize("factor", [1, 1e-12, -1])
def test_a_search_converges_at_any_scale_and_reports_the_final_loss(cls, options, factor):
    theirs = Fit(torch.optim.LBFGS, max_iter=200, **WOLFE)
    ours = Fit(cls, max_iter=200, maximize=factor < 0, **options)
    ours.loss = lambda loss=ours.loss: factor * loss()
    assert_close(ours.step() / factor, theirs.step())
    assert ours.optimizer.result.converged
    assert ours.optimizer.result.loss == ours.loss().item()
    assert ours.calls <= 1.3 * theirs.calls
    assert_close(ours.params, theirs.params, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("cls", "options"), SEARCHING)
def test_max_eval_is_kept_but_each_call_moves(cls, options):
    for limit in 1, 6:
        fit = Fit(cls, max_eval=limit, **options)
        assert fit.step() > fit.loss()
    assert fit.calls == 6


@pytest.mark.parametrize(("cls", "options"), [(LBFGS, {}), *SEARCHING])
@pytest.mark.parametrize("max_iter", [1, 60])
def test_a_step_into_nan_is_shortened(cls, options, max_iter):
    x = torch.tensor([0.3, 0.05], requires_grad=True)
    optimizer, losses = cls([x], max_iter=max_iter, **options), []

    def closure():
        optimizer.zero_grad()
        (loss := (30 * x - x.log()).sum()).backward()
        losses.append(loss.item())
        return loss

    for _ in range(120 // max_iter):
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step(closure)
    assert any(map(math.isnan, losses))
    assert_close(x.detach(), torch.full((2,), 1 / 30), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("cls", "options"), SEARCHING)
def test_an_exception_leaves_the_best_weights(cls, options):
    fit, whole = Fit(cls, **options), Fit(cls, **options)

    def failing():
        if fit.calls == 5:
            raise KeyboardInterrupt
        return fit.closure()

    with pytest.raises(KeyboardInterrupt):
        fit.optimizer.step(failing)
    whole.optimizer.param_groups[0]["max_iter"] = fit.optimizer.state[fit.params[0]]["n_iter"]
    whole.step()
    assert_close(fit.params, whole.params, rtol=0, atol=0)


def test_clearing_the_state_and_changing_the_history_size():
    fit, fresh = Fit(LBFGS, max_iter=6, **WOLFE), Fit(LBFGS, max_iter=6, **WOLFE)
    fit.step()
    fit.optimizer.param_groups[0]["history_size"] = 2
    fit.step()
    assert len(fit.optimizer.state_dict()["state"][0]["old_dirs"]) == 2
    fresh.take_over(fit)
    fresh.optimizer = LBFGS(fresh.params, max_iter=6, history_size=2, **WOLFE)
    fit.optimizer.state.clear()
    assert_close((fit.step(), fit.params), (fresh.step(), fresh.params), rtol=0, atol=0)


def test_sparse_gradients_hooks_and_a_scheduler():
    table, calls = torch.nn.Embedding(5, 2, sparse=True), []
    optimizer = LBFGS(table.parameters(), **WOLFE)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def closure():
        optimizer.zero_grad()
        (loss := (table(torch.tensor([1, 3])) - 2).square().sum()).backward()
        return loss

    optimizer.step(closure)
    scheduler.step()
    assert calls == [1]
    assert_close(table.weight[[1, 3]], torch.full((2, 2), 2.0))


def test_other_devices_are_left_to_torch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    ours, theirs = (Fit(torch.optim.LBFGS, max_iter=3, **WOLFE) for _ in range(2))
    ours.optimizer = LBFGS(ours.params, max_iter=3, **WOLFE)
    assert_close((ours.step(), ours.params), (theirs.step(), theirs.params), rtol=0, atol=0)
    assert ours.optimizer.result is None


def test_what_is_refused():
    a, b = torch.zeros(2, requires_grad=True), torch.zeros(20_001, requires_grad=True)
    with pytest.raises(ValueError, match="parameter groups"):
        LBFGS([{"params": [a]}, {"params": [b]}])
    with pytest.raises(ValueError, match="use LBFGS"):
        BFGS([b])
    with pytest.raises(RuntimeError, match="strong_wolfe"):
        Fit(LBFGS, line_search_fn="armijo").step()
    (fit := Fit(LBFGS)).step()
    with pytest.raises(ValueError, match="not a state dict of BFGS"):
        Fit(BFGS).take_over(fit)
    with pytest.raises(ValueError, match="these parameters need"):
        LBFGS([a, b, a.detach().clone()]).load_state_dict(fit.optimizer.state_dict())


def test_the_recipe_in_the_docs():
    fit = Fit(LBFGS)
    model = torch.nn.ParameterList(fit.params)
    fit.params = list(model)
    fit.optimizer = LBFGS(fit.params)
    names = run_recipe("docs/quasi-newton.md", "closure", model=model, closure=fit.closure)
    assert names["optimizer"].result.converged


def test_a_search_raises_the_first_scale_once_the_history_is_long():
    x, curvatures = torch.ones(500, dtype=torch.float64), torch.logspace(0, 4, 500).double()
    optimizer = LBFGS([x], max_iter=1, line_search_fn="strong_wolfe")

    def closure():
        x.grad = curvatures * x
        return x @ x.grad / 2

    for count in range(1, 23):
        optimizer.step(closure)
        state = optimizer.state_dict()["state"][0]
        s, y, share = state["old_stps"][-1], state["old_dirs"][-1], 0.25 * (count >= 20)
        expected = (s @ y / (y @ y)) ** (1 - share) * (s @ s / (s @ y)) ** share
        assert state["H_diag"] == pytest.approx(expected.item())
