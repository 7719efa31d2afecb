"""Adagrad, which adds `rowwise` to torch's class."""

import torch
from torch import Tensor, optim

from fastoptim import optimizers
from fastoptim.torch import _fallback, _state
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._groups import Group, TorchSpec
from fastoptim.torch._private import sparse_indices
from fastoptim.torch._setup import Setup

# What torch's constructor needs to know to make a parameter's state.
_OPTIONS_OF_STATE = ("initial_accumulator_value", "fused", "differentiable")


class Adagrad(Adapter, optim.Adagrad):
    """`torch.optim.Adagrad` as one compiled pass. `fastoptim.Adagrad` has the formula and the
    arguments.

    Args:
        rowwise: Keeps one sum for each index of the first axis, and adds the mean of the row's
            squared gradients to it, as FBGEMM does for embedding tables. It may differ by group.
            With a sparse gradient, `weight_decay` reaches the rows that it has.

    ```python
    optimizer = fastoptim.torch.Adagrad(model.parameters(), lr=0.1, rowwise=True)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Duchi, Hazan and Singer, [Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization](http://jmlr.org/papers/v12/duchi11a.html).
    """

    _spec = TorchSpec(
        optimizers.Adagrad._spec,
        gradients=("dense", "sparse"),
        rests_at_zero=True,
        eps_mode="outside",
    )

    def _hyperparameters(self, group: Group) -> Group:
        key = "initial_accumulator_value"  # torch reads it from the defaults only
        return super()._hyperparameters(group) | {key: self.defaults[key]}

    def _is_hidden(self, group: Group) -> bool:
        """torch would make sums of the parameter's own shape and dtype, which may not be ours."""
        return True

    def _make_initial_state(self) -> None:
        groups = [*map(self._hyperparameters, self.param_groups)]
        # The averages start at the first step. torch.distributed.checkpoint takes a step to learn
        # which keys to load, but only if there is no state yet.
        has_ema = any(group["ema"] is not None for group in groups)
        for group in groups:
            params, found = group["params"], _fallback.config_of(self, group)
            if found and not has_ema and _state.starts_alike(found.config) and not group["rowwise"]:
                states = _state.start_alike(self._spec, found.config, params)
            else:
                states = [{} for _ in params]
            for p, state in zip(params, states, strict=True):
                if state:
                    self.state[p] = state
                elif not found or _fallback.why_parameter(self, group, p):
                    own = {key: group[key] for key in _OPTIONS_OF_STATE}
                    self.state.update(optim.Adagrad([p], **own).state)
                elif not has_ema:
                    self._start_state(group, p)

    def _start_state(self, group: Group, p: Tensor) -> None:
        config = self._spec.configure(group, p.ndim).config
        self.state[p] = _state.filled_in(self._spec, config, p, {})

    def share_memory(self) -> None:
        """Shares the sums, as in torch, and first makes those that do not exist yet."""
        groups = [*map(self._hyperparameters, self.param_groups)]
        if any(group["state_dtype"] == "int8" for group in groups):
            raise ValueError(
                "int8 state cannot be shared, since processes would spoil each other's blocks (use "
                "bfloat16 state)"
            )
        for group in groups:
            for p in (p for p in group["params"] if not self.state.get(p)):
                self._start_state(group, p)
        super().share_memory()

    def _prepare(self, setup: Setup) -> None:
        """A row's sum moves all of its entries together, so they cannot be stepped apart."""
        if not (setup.group["rowwise"] and setup.grad.is_sparse):
            return
        if not setup.grad.sparse_dim():
            setup.grad = setup.grad.to_dense()
        elif setup.grad.sparse_dim() > 1:
            setup.check_indices()
            ids = torch.unique(sparse_indices(setup.grad)[0])
            rows = setup.grad.index_select(0, ids).to_dense()
            setup.grad = torch.sparse_coo_tensor(
                ids[None], rows, setup.p.shape, check_invariants=True
            )
