"""The replacements. torch's classes supply the signatures, the defaults and their checks."""

from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from fastoptim import optimizers
from fastoptim.torch import _state
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._rule import Group, Rule

_ADAM_FIXED = {"bias_correction": True, "eps_mode": "outside"}


class SGD(Adapter, optim.SGD):
    """`torch.optim.SGD` as one compiled pass."""

    _rule = Rule(
        optimizers.SGD._spec,
        {"lr_in_velocity": False},
        count="none",
        gradients=("dense", "sparse"),
    )


class Adagrad(Adapter, optim.Adagrad):
    """`torch.optim.Adagrad` as one compiled pass."""

    _rule = Rule(optimizers.Adagrad._spec, {"eps_mode": "outside"}, gradients=("dense", "sparse"))

    def _admit(self, group: Group, extras: Group) -> None:
        """torch's constructor has made the state already, in the parameters' own dtypes."""
        super()._admit(group, extras)
        plan, initial = self._rule.plan(group), self.defaults["initial_accumulator_value"]
        for p in group["params"]:
            if p in self.state and _state.slot_dtype(plan, p) is not p.dtype:
                state = {"sum": _state.new_slot(plan, p, "sum", initial)}
                self.state[p] = _state.with_scalars(self._rule, plan, p, state)


class RMSprop(Adapter, optim.RMSprop):
    """`torch.optim.RMSprop` as one compiled pass."""

    _rule = Rule(
        optimizers.RMSprop._spec,
        {"eps_mode": "outside"},
    )


class Adam(Adapter, optim.Adam):
    """`torch.optim.Adam` as one compiled pass."""

    _rule = Rule(optimizers.Adam._spec, _ADAM_FIXED)


class AdamW(Adam, optim.AdamW):
    """`torch.optim.AdamW` as one compiled pass."""

    _rule = Adam._rule


class SparseAdam(Adapter, optim.SparseAdam):
    """`torch.optim.SparseAdam` as one compiled pass over the rows that have a gradient."""

    _rule = Rule(
        optimizers.Adam._spec,
        {"amsgrad": False, "bias_correction": True, "eps_mode": "uncorrected"},
        count="int",
        gradients=("sparse",),
    )


class Adamax(Adapter, optim.Adamax):
    """`torch.optim.Adamax` as one compiled pass."""

    _rule = Rule(optimizers.Adamax._spec)


class NAdam(Adapter, optim.NAdam):
    """`torch.optim.NAdam` as one compiled pass."""

    _rule = Rule(optimizers.NAdam._spec)


class RAdam(Adapter, optim.RAdam):
    """`torch.optim.RAdam` as one compiled pass."""

    _rule = Rule(optimizers.RAdam._spec)


class Adadelta(Adapter, optim.Adadelta):
    """`torch.optim.Adadelta` as one compiled pass."""

    _rule = Rule(optimizers.Adadelta._spec)


class _LionArguments(optim.Optimizer):
    """Stands in for the class that torch does not have."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        own = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, own | {"foreach": foreach, "fused": fused})


class Lion(Adapter, _LionArguments):
    """`fastoptim.Lion` for tensors: the sign of a blend of momentum and gradient, with decoupled
    weight decay."""

    _rule = Rule(optimizers.Lion._spec)
