"""The replacements. torch's classes supply the signatures, the defaults and their checks."""

from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from fastoptim import optimizers
from fastoptim.torch import _state
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._rule import Group, Rule

_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM_SLOTS = (*_MOMENTS, "max_exp_avg_sq")
_ADAM_FIXED = {"bias_correction": True, "eps_mode": "outside"}


class SGD(Adapter, optim.SGD):
    """`torch.optim.SGD` as one compiled pass."""

    _rule = Rule(
        optimizers.SGD._recipe,
        ("momentum_buffer",),
        {"lr_in_velocity": False},
        count="none",
        gradients=("dense", "sparse"),
    )


class Adagrad(Adapter, optim.Adagrad):
    """`torch.optim.Adagrad` as one compiled pass."""

    _rule = Rule(
        optimizers.Adagrad._recipe, ("sum",), {"eps_mode": "outside"}, gradients=("dense", "sparse")
    )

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
        optimizers.RMSprop._recipe,
        ("square_avg", "momentum_buffer", "grad_avg"),
        {"eps_mode": "outside"},
    )


class Adam(Adapter, optim.Adam):
    """`torch.optim.Adam` as one compiled pass."""

    _rule = Rule(optimizers.Adam._recipe, _ADAM_SLOTS, _ADAM_FIXED)


class AdamW(Adam, optim.AdamW):
    """`torch.optim.AdamW` as one compiled pass."""

    _rule = Adam._rule


class SparseAdam(Adapter, optim.SparseAdam):
    """`torch.optim.SparseAdam` as one compiled pass over the rows that have a gradient."""

    _rule = Rule(
        optimizers.Adam._recipe,
        _ADAM_SLOTS,
        {"amsgrad": False, "bias_correction": True, "eps_mode": "uncorrected"},
        count="int",
        gradients=("sparse",),
    )


class Adamax(Adapter, optim.Adamax):
    """`torch.optim.Adamax` as one compiled pass."""

    _rule = Rule(optimizers.Adamax._recipe, ("exp_avg", "exp_inf"))


class NAdam(Adapter, optim.NAdam):
    """`torch.optim.NAdam` as one compiled pass."""

    _rule = Rule(optimizers.NAdam._recipe, _MOMENTS, running="mu_product")


class RAdam(Adapter, optim.RAdam):
    """`torch.optim.RAdam` as one compiled pass."""

    _rule = Rule(optimizers.RAdam._recipe, _MOMENTS)


class Adadelta(Adapter, optim.Adadelta):
    """`torch.optim.Adadelta` as one compiled pass."""

    _rule = Rule(optimizers.Adadelta._recipe, ("square_avg", "acc_delta"))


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

    _rule = Rule(optimizers.Lion._recipe, ("exp_avg",))
