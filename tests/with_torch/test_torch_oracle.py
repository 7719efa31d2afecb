"""200 float64 steps of the NumPy classes beside torch's plain implementation."""

import inspect

import numpy as np
import pytest
import torch
from optimizer_table import VARIANTS

import fastoptim as fo

STEPS = 200


def torch_has(variant):
    twin = getattr(torch.optim, variant.cls.__name__, None)
    return twin and variant.options.keys() <= inspect.signature(twin).parameters.keys()


SHARED = [variant for variant in VARIANTS if torch_has(variant)]
each_shared_class = pytest.mark.parametrize("cls", dict.fromkeys(v.cls for v in SHARED))


def twin_parameters():
    rng = np.random.default_rng(0)
    params = [rng.normal(size=(7, 5)), rng.normal(size=3)]
    return params, [torch.tensor(p) for p in params], rng


def give_gradients(params, tensors, rng, t):
    """Each side's gradients follow its own weights. The second comes late, and has gaps."""
    grads = []
    for i, (p, tensor) in enumerate(zip(params, tensors, strict=True)):
        noise, absent = rng.normal(size=p.shape), i == 1 and t % 7 < 2
        grads.append(None if absent else 0.1 * np.sin(p) + noise)
        tensor.grad = None if absent else 0.1 * tensor.sin() + torch.from_numpy(noise)
    return grads


def assert_agree(params, tensors):
    for p, tensor in zip(params, tensors, strict=True):
        np.testing.assert_allclose(p, tensor.numpy(), rtol=1e-10, atol=1e-10, equal_nan=False)


@pytest.mark.parametrize("variant", SHARED, ids=repr)
@pytest.mark.parametrize("maximize", [False, True])
def test_each_shared_option(variant, maximize):
    params, tensors, rng = twin_parameters()
    ours = variant.build(params, maximize=maximize)
    twin = getattr(torch.optim, variant.cls.__name__)
    theirs = twin(tensors, foreach=False, maximize=maximize, **variant.options)
    for t in range(STEPS):
        ours.step(give_gradients(params, tensors, rng, t))
        theirs.step()
    assert_agree(params, tensors)


@pytest.fixture(autouse=True)
def float64_scalars():
    """torch keeps step counts and NAdam's running product in its default dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(previous)


@each_shared_class
def test_groups_a_changing_rate_and_clipping(cls):
    params, tensors, rng = twin_parameters()
    ours = cls(params, lr=0.01, clip_value=0.8, groups=[fo.Group("1", lr=0.05, weight_decay=0.2)])
    groups = [{"params": tensors[:1]}, {"params": tensors[1:], "lr": 0.05, "weight_decay": 0.2}]
    theirs = getattr(torch.optim, cls.__name__)(groups, lr=0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(theirs, 0.99)
    for t in range(STEPS):
        ours.step(give_gradients(params, tensors, rng, t))
        ours.lr *= 0.99
        torch.nn.utils.clip_grad_value_(tensors, 0.8)
        theirs.step()
        scheduler.step()
    assert_agree(params, tensors)


@pytest.mark.parametrize(
    ("cls", "twin", "options"),
    [
        (fo.SGD, torch.optim.SGD, {}),
        (fo.Adagrad, torch.optim.Adagrad, {}),
        (fo.Adam, torch.optim.SparseAdam, {"eps_mode": "uncorrected"}),
    ],
)
def test_rows_beside_sparse_gradients(cls, twin, options):
    (p, _), (tensor, _), rng = twin_parameters()
    ours, theirs = cls(p, lr=0.01, **options), twin([tensor], lr=0.01)
    with torch.sparse.check_sparse_tensor_invariants():
        for _ in range(STEPS):
            ids, values = rng.integers(7, size=4), rng.normal(size=(4, 5))
            ours.step(fo.Rows(ids, values))
            tensor.grad = torch.sparse_coo_tensor(torch.tensor(ids[None]), values, p.shape)
            theirs.step()
    assert_agree([p], [tensor])
