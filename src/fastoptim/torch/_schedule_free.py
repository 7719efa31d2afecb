"""Schedule-free AdamW, with the groups and state of the `schedulefree` package."""

from functools import partial

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from fastoptim import optimizers
from fastoptim._core.runtime import uninterrupted
from fastoptim._core.tree import subject
from fastoptim.torch import _private, _state, _threads
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._groups import Group, State, TorchSpec, name_of, plain, rate_of
from fastoptim.torch._update import Commit

_AT_THE_START = {"k": 0, "lr_max": -1.0, "weight_sum": 0.0, "scheduled_lr": 0.0}


class _Arguments(optim.Optimizer):
    """Stands in for `schedulefree`'s class, which need not be installed."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "r": r}
        own |= {"warmup_steps": warmup_steps, "weight_lr_power": weight_lr_power}
        super().__init__(params, own | _AT_THE_START | {"train_mode": False, "foreach": foreach})


class ScheduleFreeAdamW(Adapter, _Arguments):
    """`schedulefree.AdamWScheduleFree` as one compiled pass. `fastoptim.ScheduleFreeAdamW` has the
    formula and the arguments.

    Like the original it starts in evaluation mode, in which it refuses to step.

    ```python
    optimizer = fastoptim.torch.ScheduleFreeAdamW(model.parameters(), warmup_steps=100)
    optimizer.train()
    model(x).sum().backward()
    optimizer.step()
    optimizer.eval()  # before evaluating the model
    ```

    From Defazio et al., [The Road Less Scheduled](https://arxiv.org/abs/2405.15682).
    """

    _spec = TorchSpec(optimizers.ScheduleFreeAdamW._spec, count="group", maximize=False)

    def train(self) -> None:
        """Moves the parameters to the point where gradients are taken."""
        self._set_mode(True)

    def eval(self) -> None:
        """Moves the parameters to the average, which is the result of training."""
        self._set_mode(False)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, in the mode that the optimizer is in."""
        super().add_param_group(param_group)
        param_group["train_mode"] = self.param_groups[0].get("train_mode", False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _set_mode(self, training: bool) -> None:
        def move() -> None:
            for weight, z, share in moves:
                # One rounding, so that a round trip seldom changes a bit. Infinite weights stay.
                dtype = torch.promote_types(weight.dtype, z.dtype)
                moved = torch.lerp(weight.to(dtype), z.to(dtype), share)
                weight.copy_(torch.where(weight.isinf(), weight, moved))
            for group in self.param_groups:
                group["train_mode"] = training

        with self._lock, _threads.fork_safe():
            moves = self._moves(training)
            uninterrupted(move)
        _private.drop_gathered_weights()

    def _moves(self, training: bool) -> list[tuple[Tensor, Tensor, float]]:
        """Each weight to move, its `z`, and the share of the way there. All are checked first."""
        groups = [self._hyperparameters(group) for group in self.param_groups]
        moves = []
        for position, (group, p) in enumerate((g, p) for g in groups for p in g["params"]):
            if group["train_mode"] == training or not (state := self.state.get(p)):
                continue
            config = self._spec.configure(group, p.ndim)
            if problem := _state.why_unfit(self._spec, config, p, state):
                raise ValueError(f"{subject('parameter', name_of(groups, position))} {problem}")
            beta = plain(group["betas"])[0]
            share = 1 - beta if training else 1 - 1 / beta
            weight = _private.local_of(p).detach()
            moves.append((weight, _private.local_of(state["z"]).to(weight.device), share))
        return moves

    def _group_state(self, group: Group, original: Group, commits: list[Commit]) -> State:
        """The count and the sums are the group's, and advance whichever gradients there are."""
        if not group["train_mode"]:
            raise RuntimeError(
                "cannot step in evaluation mode (call optimizer.train() first); nothing was updated"
            )
        k, lr_max, weight_sum, warmup_steps, r, power = (
            plain(group[key])
            for key in ("k", "lr_max", "weight_sum", "warmup_steps", "r", "weight_lr_power")
        )
        rate = rate_of(group) * ((k + 1) / warmup_steps if k + 1 < warmup_steps else 1.0)
        after = {"k": k + 1, "scheduled_lr": rate, "lr_max": max(rate, lr_max)}
        after["weight_sum"] = weight_sum + (k + 1) ** r * after["lr_max"] ** power
        commits.append(partial(original.update, after))
        before = torch.tensor([k, lr_max, weight_sum], dtype=torch.float64, device="cpu")
        return dict(zip(("step", "lr_max", "weight_sum"), before.unbind(), strict=True))
