"""200 float64 steps of the NumPy classes beside torch's plain implementation."""

import inspect

import numpy as np
import pytest
import schedulefree
import torch
from optimizer_table import VARIANTS

import fastoptim as fo

STEPS = 200


def torch_has(variant):
    twin = getattr(torch.optim, variant.cls.__name__, None)
    # torch's Muon multiplies in bfloat16, and has a test of its own.
    twin = None if variant.cls is fo.Muon else twin
    return twin and variant.options.keys() <= inspect.signature(twin).parameters.keys()


SHARED = [variant for variant in VARIANTS if torch_has(variant)]
each_shared_class = pytest.mark.parametrize("cls", dict.fromkeys(v.cls for v in SHARED))


def twin_parameters():
    rng = np.random.default_rng(0)
    params = [rng.normal(size=(7, 5)), rng.normal(size=3), rng.normal(size=(2, 3, 4, 5))]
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
    groups = [{"params": tensors[::2]}, {"params": tensors[1:2], "lr": 0.05, "weight_decay": 0.2}]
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
    (p, *_), (tensor, *_), rng = twin_parameters()
    ours, theirs = cls(p, lr=0.01, **options), twin([tensor], lr=0.01)
    with torch.sparse.check_sparse_tensor_invariants():
        for _ in range(STEPS):
            ids, values = rng.integers(7, size=4), rng.normal(size=(4, 5))
            ours.step(fo.Rows(ids, values))
            tensor.grad = torch.sparse_coo_tensor(torch.tensor(ids[None]), values, p.shape)
            theirs.step()
    assert_agree([p], [tensor])


@pytest.mark.parametrize(
    "variant", [v for v in VARIANTS if v.cls is fo.ScheduleFreeAdamW], ids=repr
)
def test_schedule_free_beside_its_library(variant):
    params, tensors, rng = twin_parameters()
    ours = variant.build(params)
    theirs = schedulefree.AdamWScheduleFree(tensors, foreach=False, **variant.options)
    theirs.train()
    for t in range(STEPS):
        if t == 100:
            ours.lr = theirs.param_groups[0]["lr"] = 1e-3
        ours.step(give_gradients(params, tensors, rng, t=2))  # It counts by group, so no gaps.
        theirs.step()
    assert_agree(params, tensors)
    theirs.eval()
    with ours.averaged():
        assert_agree(params, tensors)


@pytest.mark.parametrize("shape", [(24, 24), (40, 12), (12, 40)])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_agrees_to_the_accuracy_of_bfloat16(shape, options):
    p, tensor = np.zeros(shape, np.float32), torch.zeros(shape, dtype=torch.float32)
    ours, theirs = fo.Muon(p, **options), torch.optim.Muon([tensor], **options)
    for g in np.random.default_rng(0).standard_normal((5, *shape), np.float32):
        ours.step(g)
        tensor.grad = torch.tensor(g)
        theirs.step()
    assert np.linalg.norm(p - tensor.numpy()) < 0.03 * np.linalg.norm(p)


@pytest.mark.parametrize("cls", [fo.SGD, fo.Adam, fo.RMSprop, fo.Adagrad])
def test_complex_parameters_with_autograds_gradients(cls):
    start, target = np.random.default_rng(0).normal(size=(2, 3, 8)).view(complex)
    p, tensor = start.copy(), torch.tensor(start, requires_grad=True)
    ours = cls(p, lr=0.01, weight_decay=0.1)
    theirs = getattr(torch.optim, cls.__name__)([tensor], lr=0.01, weight_decay=0.1, foreach=False)
    for _ in range(20):
        theirs.zero_grad()
        (tensor - torch.tensor(target)).abs().square().sum().backward()
        theirs.step()
        ours.step(2 * (p - target))
    assert_agree([p], [tensor.detach()])
