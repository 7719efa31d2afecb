"""All of `torch.optim` is there, and what torch's class runs, ours runs."""

import importlib
import inspect
import pkgutil

import pytest
import torch
from adapter_pair import (
    OURS,
    Pair,
    assert_same_bits,
    parameters,
    params_of,
    run,
    snapshot,
    through_a_file,
)
from observing import run_python
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import fastoptim as fo
import fastoptim.torch as ft
from fastoptim.torch._adapter import Adapter

SUBMODULES = [m.name for m in pkgutil.iter_modules(torch.optim.__path__) if m.name[0] != "_"]


def test_every_name_is_torchs_own_or_a_subclass_of_it():
    assert {*torch.optim.__all__} < {*ft.__all__}
    assert ft.lr_scheduler is torch.optim.lr_scheduler
    for name in {*torch.optim.__all__} & {*OURS}:
        ours, theirs = getattr(ft, name), getattr(torch.optim, name)
        assert issubclass(ours, theirs)
        assert {*inspect.signature(theirs).parameters} <= {*inspect.signature(ours).parameters}


@pytest.mark.parametrize("name", SUBMODULES)
def test_a_submodule_has_our_classes_and_otherwise_torchs_objects(name):
    ours, theirs = (importlib.import_module(f"{m.__name__}.{name}") for m in (ft, torch.optim))
    assert theirs.__name__ == f"torch.optim.{name}"
    for key in theirs.__all__:
        assert getattr(ours, key) is getattr(ft if key in OURS else theirs, key)
        assert not getattr(getattr(theirs, key), "__module__", "").startswith("fastoptim")


def test_a_submodule_can_be_the_first_import():
    code = "from fastoptim.torch.lr_scheduler import StepLR; print(StepLR.__module__)"
    assert run_python(code) == "torch.optim.lr_scheduler"


@pytest.fixture
def later_sgd(monkeypatch):
    """Our class over that of a release of torch which has one more option."""

    class Later(torch.optim.SGD):
        def __init__(self, params, lr=0.5, momentum=0, *, shift=0.0):
            super().__init__(params, lr, momentum)
            self.defaults["shift"] = shift
            for group in self.param_groups:
                group.setdefault("shift", shift)

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    p += group["shift"] - group["lr"] * p.grad

    monkeypatch.setattr("fastoptim.torch._fallback.TORCH_CLASSES", (Later,))
    return type("Ours", (Adapter, Later), {"_spec": ft.SGD._spec})


def test_a_group_with_an_option_of_a_later_torch_goes_to_torch(later_sgd):
    a, b = (Parameter(torch.zeros(2)) for _ in range(2))
    a.grad = b.grad = torch.ones(2)
    optimizer = later_sgd([{"params": [a], "clip_value": 0.5}, {"params": [b], "shift": 10.0}])
    optimizer.step()
    assert (a.tolist(), b.tolist()) == ([-0.25] * 2, [9.5] * 2)
    optimizer.param_groups[0]["shift"] = 1.0
    with pytest.raises(ValueError, match=r"shift=1\.0, so it goes to torch.*no clip_value"):
        optimizer.step()
    with pytest.raises(ValueError, match=r"shift=2, so it goes to torch.*no ema"):
        later_sgd([a], shift=2, ema=0.9)


def resumed(pair):
    for optimizer in pair.run(2):
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    return pair.run(2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 1.5}),
        ("RMSprop", {"alpha": 1.0}),
        ("Muon", {"momentum": 1.5}),
    ],
)
def test_a_value_that_only_torch_allows(name, options):
    resumed(Pair(name, options, lambda: parameters([(5, 7)]))).check(tolerance=0)
    with pytest.raises(ValueError, match=[*options][-1]):
        getattr(ft, name)(parameters([(5, 7)]), **options, clip_norm=1.0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9}), ("Adam", {"eps": 1e-4}), ("Adagrad", {"eps": 1e-4})],
)
def test_float16_goes_to_torch_if_eps_does_not_vanish_in_it(name, options):
    resumed(Pair(name, options, lambda: parameters(dtype=torch.float16))).check(tolerance=0)


def tied():
    (p,) = parameters([(3, 4)])
    return [p, Parameter(p.data.T), Parameter(p.data[2])]


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("AdamW", {})]
)
def test_parameters_that_share_memory_each_add_their_update(name, options):
    pair = resumed(Pair(name, options, lambda: [*parameters([(5,)]), *tied()]))
    pair.check()
    assert_same_bits(*(params_of(optimizer)[1:] for optimizer in pair))
    optimizer = getattr(ft, name)(tied(), clip_norm=1.0)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"shares memory with another parameter.*no clip_norm"):
        run(optimizer, 1)
    assert_same_bits(snapshot(optimizer), before)


KINDS = {
    "sparse": torch.Tensor.to_sparse,
    "mkldnn": torch.Tensor.to_mkldnn,
    "negated": lambda x: (-x)._neg_view(),
    "conjugated": lambda x: torch.complex(x, x).conj(),
    "TwoTensor": lambda x: TwoTensor(x, x.clone()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_tensor_that_only_torch_steps(kind):
    def build(cls, **options):
        params = [torch.ones(3), KINDS[kind](torch.arange(1.0, 4.0))]
        for p in params:
            p.grad = p.clone()
        return cls(params, 0.25, **options)

    ours, theirs = build(ft.SGD), build(torch.optim.SGD)
    ours.step(), theirs.step()
    assert repr(params_of(ours)) == repr(params_of(theirs))
    assert "2.25" in repr(params_of(ours)[1])
    with pytest.raises(ValueError, match=rf"\[1\]' .*{kind}.*which has no ema"):
        build(ft.SGD, ema=0.9).step()
    with pytest.raises(TypeError, match=kind):
        build(ft.LAMB).step()


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("Muon", {"matrix_axes": (0, (1, 2, 3))}, (4, 3, 2, 2)),
        ("Muon", {"matrix_axes": (1, 2), "adjust_lr_fn": "spectral_unclamped"}, (3, 2, 5)),
        ("LAMB", {"adamw": True}, (5,)),
        ("Adafactor", {"scale_parameter": False}, (3, 4)),
    ],
)
@pytest.mark.parametrize("by_group", [False, True])
def test_a_keyword_of_one_rule_acts_as_in_numpy(name, options, shape, by_group):
    (p,), cls = parameters([shape]), getattr(ft, name)
    optimizer = cls([{"params": [p], **options}]) if by_group else cls([p], **options)
    expected = p.detach().numpy().copy()
    twin = getattr(fo, name)(expected, **options)
    for step in range(3):
        twin.step(run(optimizer, 1, step).param_groups[0]["params"][0].grad.numpy())
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(p.detach(), torch.from_numpy(expected))


def test_muon_never_leaves_torch_an_adjustment_that_it_would_ignore():
    p = Parameter(torch.empty(2, 3, device="meta"))
    p.grad = torch.empty_like(p)
    optimizer = ft.Muon([p], adjust_lr_fn="spectral_unclamped")
    if torch.__version__ >= "2.14":
        optimizer.step()
        assert optimizer.state[p]
    else:
        with pytest.raises(ValueError, match="has no adjust_lr_fn='spectral_unclamped'"):
            optimizer.step()
    with pytest.raises(ValueError, match="adjust_lr_fn"):
        ft.Muon([p], adjust_lr_fn="unclamped")
    with pytest.raises(ValueError, match="2D"):
        ft.Muon(parameters([(2, 3, 4)]))
