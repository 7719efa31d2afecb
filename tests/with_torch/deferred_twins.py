"""A model with deferred gradients beside an ordinary twin."""

import copy
import functools

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import fastoptim.torch as ft
from fastoptim.torch.defer import _embedding, _linear

INPUTS, OUTPUTS = 1031, 1020  # just large enough to be deferred
ROWS, WIDTH = 8200, 32
_embedding.SMALLEST_TABLE = ROWS * WIDTH  # At its true value these tests take three times as long.
_embedding.SMALLEST_SPARSE_GRADIENT = _linear.SMALLEST_BFLOAT16_LAYER = 0


@functools.cache
def _network():
    torch.manual_seed(0)
    layers = nn.Linear(INPUTS, OUTPUTS), nn.ReLU(inplace=True), nn.Linear(OUTPUTS, INPUTS)
    return nn.Sequential(*layers).double()


def network():
    return copy.deepcopy(_network())


@functools.cache
def _rows():
    return torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def table(kind=nn.Embedding, **options):
    return kind(ROWS, WIDTH, _weight=_rows().clone(), **options)


def ids_of(seed, shape=(4, 5)):
    """Half are among the first five rows, so that ids repeat."""
    ids = torch.randint(ROWS, shape, generator=torch.Generator().manual_seed(seed))
    return torch.where(ids % 2 == 0, ids % 5, ids)


def batch(seed=0, shape=(3,), dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, INPUTS, dtype=dtype, generator=generator)


def backward(model, seed=0, shape=(3,)):
    dtype = next(model.parameters()).dtype
    model(batch(seed, shape, dtype)).abs().square().sum().backward()


def gradients(model):
    return [None if p.grad is None else p.grad.detach() for p in model.parameters()]


def assert_close(ours, theirs, tolerance):
    """`torch.testing.assert_close` takes ten times as long on large tensors."""
    if isinstance(ours, list | tuple):
        for a, b in zip(ours, theirs, strict=True):
            assert_close(a, b, tolerance)
    elif isinstance(ours, torch.Tensor):
        assert (ours.shape, ours.dtype, ours.layout) == (theirs.shape, theirs.dtype, theirs.layout)
        ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()
    else:
        assert ours == theirs


def check_twins(scenario, make=network, optimizer=None, tolerance=1e-11):
    """Runs `scenario(model, optimizer)` and a step, without and with `defer_gradients`. What it
    returns, the weights and the last gradients must agree."""
    results = []
    for deferred in (False, True):
        torch.manual_seed(1)
        model = make()
        if deferred:
            ft.defer_gradients(model)
        stepper = (optimizer or functools.partial(ft.SGD, lr=1e-3))(model.parameters())
        torch.manual_seed(2)
        seen = scenario(model, stepper)
        stepper.step()
        results.append([seen, list(model.parameters()), gradients(model)])
    assert_close(results[1], results[0], tolerance)


def largest_allocation(work):
    """In bytes, of those that torch makes while `work` runs."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    return max(event.self_cpu_memory_usage for event in profiler.events())


def stores_a_gradient(work):
    return largest_allocation(work) >= 2 * INPUTS * OUTPUTS
