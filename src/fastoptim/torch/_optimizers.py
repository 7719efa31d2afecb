"""Replacements that take their signatures, defaults and checks from torch's classes."""

import inspect
from typing import Any

from torch import optim
from torch.optim.optimizer import ParamsT

from fastoptim import _checks, optimizers
from fastoptim.optimizers.muon import MATRIX_SPEC
from fastoptim.torch import _momentum
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._groups import Group, TorchSpec
from fastoptim.torch._setup import Setup


class SGD(Adapter, optim.SGD):
    """`torch.optim.SGD` as one compiled pass. `fastoptim.SGD` has the formula and the arguments.

    ```python
    optimizer = fastoptim.torch.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Sutskever et al., [On the importance of initialization and momentum in deep
    learning](http://www.cs.toronto.edu/%7Ehinton/absps/momentum.pdf).
    """

    _spec = TorchSpec(
        optimizers.SGD._spec._replace(variant=_momentum.variant),
        count="none",
        gradients=("dense", "sparse"),
        first_step={"dampening": 0.0},
        rests_at_zero=True,
        lr_in_velocity=False,
    )

    def _prepare(self, setup: Setup) -> None:
        if setup.group["momentum"]:
            _momentum.prepare(setup)


class RMSprop(Adapter, optim.RMSprop):
    """`torch.optim.RMSprop` as one compiled pass. `fastoptim.RMSprop` has the formula and the
    arguments.

    ```python
    optimizer = fastoptim.torch.RMSprop(model.parameters(), lr=0.01, alpha=0.9)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Hinton's [lecture
    slides](https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf).
    """

    _spec = TorchSpec(optimizers.RMSprop._spec, eps_mode="outside")


class Adam(Adapter, optim.Adam):
    """`torch.optim.Adam` as one compiled pass. `fastoptim.Adam` has the formula and the arguments.

    ```python
    optimizer = fastoptim.torch.Adam(model.parameters(), lr=1e-3)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Kingma and Ba, [Adam: A Method for Stochastic
    Optimization](https://arxiv.org/abs/1412.6980).
    """

    _spec = TorchSpec(
        optimizers.Adam._spec._replace(
            options={**optimizers.Adam._spec.options, "decoupled_weight_decay": _checks.flag},
            decoupled="decoupled_weight_decay",
        ),
        bias_correction=True,
        eps_mode="outside",
    )


class AdamW(Adam, optim.AdamW):
    """`torch.optim.AdamW` as one compiled pass. `fastoptim.AdamW` has the formula and the
    arguments.

    ```python
    optimizer = fastoptim.torch.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, clip_norm=1.0)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Loshchilov and Hutter, [Decoupled Weight Decay
    Regularization](https://arxiv.org/abs/1711.05101).
    """

    _spec = Adam._spec


class SparseAdam(Adapter, optim.SparseAdam):
    """`torch.optim.SparseAdam` as one compiled pass over the rows that have a gradient.

    `fastoptim.Adam` has the arguments, and the formula under `eps_mode="uncorrected"`. The other
    rows and their state stay as they are.

    ```python
    table = torch.nn.Embedding(1000, 16, sparse=True)
    optimizer = fastoptim.torch.SparseAdam(table.parameters(), lr=1e-3)
    table(torch.tensor([3, 7])).sum().backward()
    optimizer.step()
    ```

    From Kingma and Ba, [Adam: A Method for Stochastic
    Optimization](https://arxiv.org/abs/1412.6980).
    """

    _spec = TorchSpec(
        optimizers.Adam._spec,
        count="int",
        gradients=("sparse",),
        amsgrad=False,
        bias_correction=True,
        eps_mode="uncorrected",
        weight_decay=0.0,
    )


class Adamax(Adapter, optim.Adamax):
    """`torch.optim.Adamax` as one compiled pass. `fastoptim.Adamax` has the formula and the
    arguments.

    ```python
    optimizer = fastoptim.torch.Adamax(model.parameters(), lr=2e-3)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Kingma and Ba, [Adam: A Method for Stochastic
    Optimization](https://arxiv.org/abs/1412.6980).
    """

    _spec = TorchSpec(optimizers.Adamax._spec)


class NAdam(Adapter, optim.NAdam):
    """`torch.optim.NAdam` as one compiled pass. `fastoptim.NAdam` has the formula and the
    arguments.

    ```python
    optimizer = fastoptim.torch.NAdam(model.parameters(), lr=2e-3)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Dozat, [Incorporating Nesterov Momentum into
    Adam](https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ).
    """

    _spec = TorchSpec(optimizers.NAdam._spec)


class RAdam(Adapter, optim.RAdam):
    """`torch.optim.RAdam` as one compiled pass. `fastoptim.RAdam` has the formula and the
    arguments.

    ```python
    optimizer = fastoptim.torch.RAdam(model.parameters(), lr=1e-3)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Liu et al., [On the Variance of the Adaptive Learning Rate and
    Beyond](https://arxiv.org/abs/1908.03265).
    """

    _spec = TorchSpec(optimizers.RAdam._spec)


class Adadelta(Adapter, optim.Adadelta):
    """`torch.optim.Adadelta` as one compiled pass. `fastoptim.Adadelta` has the formula and the
    arguments.

    ```python
    optimizer = fastoptim.torch.Adadelta(model.parameters(), rho=0.95)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Zeiler, [ADADELTA: An Adaptive Learning Rate Method](https://arxiv.org/abs/1212.5701).
    """

    _spec = TorchSpec(optimizers.Adadelta._spec)


class Adafactor(Adapter, optim.Adafactor):
    """`torch.optim.Adafactor`, with no temporary of the parameter's size. `fastoptim.Adafactor` has
    the formula and the arguments, `scale_parameter` too, which torch's class lacks.

    ```python
    optimizer = fastoptim.torch.Adafactor(model.parameters(), lr=1e-2)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Shazeer and Stern, [Adafactor: Adaptive Learning Rates with Sublinear Memory
    Cost](https://arxiv.org/abs/1804.04235).
    """

    _spec = TorchSpec(optimizers.Adafactor._spec)


class Muon(Adapter, optim.Muon):
    """`torch.optim.Muon`, with its products in float32, or float64 for float64 weights.

    `fastoptim.Muon` has the formula and the arguments. Like torch's class, this one takes only
    matrices, unless it or a group is given `matrix_axes`. Give the other parameters to an `AdamW`.

    ```python
    matrices = [p for p in model.parameters() if p.ndim == 2]
    optimizer = fastoptim.torch.Muon(matrices, lr=1e-3, adjust_lr_fn="match_rms_adamw")
    model(x).sum().backward()
    optimizer.step()
    ```

    From Jordan et al., [Muon: An optimizer for hidden layers in neural
    networks](https://kellerjordan.github.io/posts/muon/).
    """

    _spec = TorchSpec(MATRIX_SPEC, count="none", maximize=False)

    def _construct(self, params: ParamsT, rule_extras: Group, args: Any, kwargs: Any) -> None:
        """Before 2.14, torch's constructor refuses `"spectral_unclamped"`."""
        given = inspect.signature(optim.Muon).bind(params, *args, **kwargs).arguments
        del given["params"]
        chosen = {"adjust_lr_fn": given.pop("adjust_lr_fn", None)}
        super()._construct(params, rule_extras | chosen, (), given)
