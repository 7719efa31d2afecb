"""Schedule-free AdamW, with the groups and state of the `schedulefree` package."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from fastoptim._core.engine import Engine
from fastoptim._core.records import Record
from fastoptim.optimizers.schedule_free import WITH_Y, Action, moving
from fastoptim.torch import _groups, _records, _state, _threads
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._groups import Group, State, TorchSpec, as_python, rate_of
from fastoptim.torch._private import version_of
from fastoptim.torch._setup import Commit
from fastoptim.torch._tensors import READER, as_real, drop_gathered_weights, is_dtensor, local_of

_AT_THE_START = {"k": 0, "lr_max": -1.0, "weight_sum": 0.0, "scheduled_lr": 0.0}


def _checksums(*tensors: Tensor) -> list[int]:
    local = (as_real(local_of(t).detach()).float() for t in tensors)
    return [int(t.view(torch.int32).sum()) for t in local if t.is_cpu]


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

    _spec = TorchSpec(WITH_Y, count="group", optional=("y",), maximize=False)
    _progress_keys = (*_AT_THE_START, "train_mode")

    def _start_engine(self) -> None:
        super()._start_engine()
        self._beta_in_use: dict[int, float] = {}  # by group: the one that places y between x and z
        self._last_seen: dict[int, tuple[ref[Tensor], int]] = {}  # by a state's id: z, its version

    def __getstate__(self) -> dict[str, Any]:
        self._check_edits([*map(self._hyperparameters, self.param_groups)])
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._last_seen.clear()
        self._drop_outdated_copies()
        self._beta_in_use.update(enumerate(as_python(g["betas"])[0] for g in self.param_groups))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        super()._step()
        if len(self._last_seen) != len(self.state):  # A parameter has just got its state.
            self._drop_outdated_copies()

    def train(self) -> None:
        """Moves the parameters to the point where gradients are taken."""
        self._move("from_average", train_mode=True)

    def eval(self) -> None:
        """Moves the parameters to the average, which is the result of training."""
        self._move("to_average", train_mode=False)

    @contextmanager
    def _averaged_weights(self) -> Iterator[None]:
        """The weights come back through `train()`, and so only to rounding error."""
        was_training = any(group["train_mode"] for group in self.param_groups)
        try:
            self.eval()
            yield
        finally:
            if was_training:
                self.train()

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, in the mode that the optimizer is in."""
        super().add_param_group(param_group)
        param_group["train_mode"] = self.param_groups[0].get("train_mode", False)

    def state_dict(self) -> dict[str, Any]:
        """The state dict of `schedulefree`'s class. It also has a parameter's "y" where that is not
        the weights: they are bfloat16, or have been edited since the last step."""
        self._check_edits([*map(self._hyperparameters, self.param_groups)])
        return super().state_dict()

    def _saved_state(self, group: Group, p: Tensor, state: State) -> State:
        saved = super()._saved_state(group, p, state)
        if "y" not in saved or (p.dtype is torch.bfloat16 and group["lr_max"] > 0):
            return saved
        y, z, weights = saved["y"], saved["z"].detach(), p.detach()
        if is_dtensor(p):  # Every process must save the same keys, so z takes in any edit.
            z = z.clone()
            local_of(z).add_((local_of(weights) - local_of(y)).nan_to_num(0, 0, 0))
        elif not torch.equal(weights.to(y), y):
            return saved
        del saved["y"]
        z.checksums = _checksums(p, z)
        return saved | {"z": z}

    def _after_load(self, p: Tensor, saved: State, state: State) -> None:
        """If the model has its saved weights already, any later change of them is an edit."""
        checksums = getattr(saved.get("z"), "checksums", None)
        if checksums and "y" not in state and checksums == _checksums(p, state["z"]):
            state["y"] = torch.empty_like(state["z"]).copy_(p)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _move(self, action: Action, train_mode: bool) -> None:
        """One native call moves all the weights, and sets the groups' `train_mode`."""
        with self._lock, _threads.fork_safe():
            groups = [*map(self._hyperparameters, self.param_groups)]
            self._check_edits(groups)
            listing = _records.RecordList(self, groups)
            settings = [moving(self._spec.configure(group).config, action) for group in groups]
            zeros = cache(torch.zeros((), device="cpu").expand)
            for position, (g, p) in enumerate(listing.members):
                if groups[g]["train_mode"] != train_mode and "z" in (
                    state := self.state.get(p, ())
                ):
                    record = Record(position, p, None, state, settings[g])
                    if not _state.are_like(p, state, ("z", "y")):
                        self._set_up_move(listing, record)
                    record.gradient, record.settings = zeros(record.weight.shape), settings[g]
                    record.count = 1
                    listing.records.append(record)
                    listing.written.append(p)
            listing.commits += [partial(g.update, train_mode=train_mode) for g in self.param_groups]
            engine, options = Engine(READER), _groups.unchecked_options()
            engine.step(listing.records, options, listing.commits, listing.name_of)
            self._drop_outdated_copies()
        drop_gathered_weights(listing.written)

    def _set_up_move(self, listing: _records.RecordList, record: Record) -> None:
        p, weight = record.weight, local_of(record.weight)
        if weight.is_cpu and weight.dtype is not torch.float16:
            listing.set_up(record)
        else:  # The model has been converted for evaluation, so a copy moves in its place.
            copy = weight.detach().to("cpu", local_of(self.state[p]["z"]).dtype)
            listing.set_up(record, stand_in=copy)
            listing.commits.append(partial(weight.data.copy_, copy))

    def _drop_outdated_copies(self) -> None:
        """The slot y is a copy of the weights, and shows by how much an edit must move z. A user
        who has set z has seen to that, and the copy is then made anew."""
        for state in self.state.values():
            if "y" in state and isinstance(z := state.get("z"), Tensor):
                seen = self._last_seen.get(id(state))
                if seen and seen[0]() is z and seen[1] == version_of(z):
                    continue
                if seen or state["y"].shape != z.shape:
                    del state["y"]
                self._last_seen[id(state)] = ref(z), version_of(z)

    def _check_edits(self, groups: list[Group]) -> None:
        self._drop_outdated_copies()
        for g, group in enumerate(groups):
            beta = as_python(group["betas"])[0]
            if group["train_mode"] and group["k"] and self._beta_in_use.get(g, beta) != beta:
                raise ValueError(
                    f"betas[0] was {self._beta_in_use[g]} and is {beta}, which would move the "
                    "average (set it back, and change it between optimizer.eval() and "
                    "optimizer.train()); nothing was updated"
                )
            self._beta_in_use[g] = beta

    def _group_states(self, groups: list[Group], commits: list[Commit]) -> list[State]:
        self._check_edits(groups)
        pairs = zip(groups, self.param_groups, strict=True)
        return [self._group_state(group, original, commits) for group, original in pairs]

    def _group_state(self, group: Group, original: Group, commits: list[Commit]) -> State:
        """The count and the sums are the group's, and advance whichever gradients there are."""
        if not group["train_mode"]:
            raise RuntimeError(
                "cannot step in evaluation mode (call optimizer.train() first); nothing was updated"
            )
        k, lr_max, weight_sum, warmup_steps, r, power = (
            as_python(group[key])
            for key in ("k", "lr_max", "weight_sum", "warmup_steps", "r", "weight_lr_power")
        )
        rate = rate_of(group) * ((k + 1) / warmup_steps if k + 1 < warmup_steps else 1.0)
        after = {"k": k + 1, "scheduled_lr": rate, "lr_max": max(rate, lr_max)}
        after["weight_sum"] = weight_sum + (k + 1) ** r * after["lr_max"] ** power
        commits.append(partial(original.update, after))
        before = torch.tensor([k, lr_max, weight_sum], dtype=torch.float64, device="cpu")
        return dict(zip(("step", "lr_max", "weight_sum"), before.unbind(), strict=True))
