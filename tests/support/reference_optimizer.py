"""What an optimizer class should do, stage after stage in float64, around `fastoptim.reference`."""

import math

import numpy as np
from array_cases import widened
from optimizer_table import slots_of

import fastoptim as fo


class ReferenceParameter:
    def __init__(self, variant, p, lr, clip_value=None, maximize=False, ema=None, bounds=None):
        self.variant, self.lr, self.bounds, self.frozen = variant, lr, bounds, False
        self.clip_value, self.maximize, self.ema = clip_value, maximize, variant.ema(ema)
        self.p = np.array(p, np.float64)
        self.state = variant.initial_state(self.p)
        self.uncorrected_average = np.zeros_like(self.p)
        self.count = self.average_steps = 0
        self.accumulated = []

    def densified(self, gradients):
        """The sum of the gradients, and an index of the rows that are in it."""
        g, rows = np.zeros_like(self.p), []
        for gradient in gradients:
            if isinstance(gradient, fo.Rows):
                np.add.at(g, gradient.ids, np.asarray(gradient.values, np.float64))
                rows.append(np.ravel(gradient.ids))
            else:
                g += np.asarray(gradient, np.float64)
        return g, np.unique(np.concatenate(rows)) if len(rows) == len(gradients) else ...

    def update(self, g, where):
        if self.clip_value is not None:
            g = np.clip(g, -self.clip_value, self.clip_value)
        if self.maximize:
            g = -g
        self.count += 1
        arrays = [self.p, *self.state]
        p, *state = parts = [array[where] for array in arrays]
        options = {"step": self.count, "lr": self.lr, "bounds": self.bounds}
        g = np.asarray(g)[where]
        self.variant.apply(self.variant.reference, p, g, state, nonfinite="propagate", **options)
        for array, part in zip(arrays, parts, strict=True):
            array[where] = part

    def edit(self, p):
        if self.variant.cls is fo.ScheduleFreeAdamW:
            self.state[1] += p - self.p
        self.p = p

    def grow(self, rows):
        height, kept = len(self.p), self.state
        self.p = np.concatenate([self.p, rows])
        self.state = self.variant.initial_state(self.p)
        for array, old in zip(self.state, kept, strict=True):
            array[slice(len(old)) if old.ndim else ...] = old
        weight = 1 - self.ema**self.average_steps if self.ema else 1
        self.uncorrected_average = np.concatenate([self.uncorrected_average, weight * rows])
        self.accumulated = [
            g if isinstance(g, fo.Rows) else np.concatenate([g, 0 * self.p[height:]])
            for g in self.accumulated
        ]

    def advance_average(self):
        self.average_steps += 1
        if self.ema is not None:
            self.uncorrected_average = self.ema * self.uncorrected_average + (1 - self.ema) * self.p

    @property
    def average(self):
        if self.variant.cls is fo.ScheduleFreeAdamW and self.count:
            b1, z = self.variant.options.get("betas", (0.9,))[0], self.state[1]
            return np.clip((self.p - (1 - b1) * z) / b1, *self.bounds or (-np.inf, np.inf))
        if self.ema is None or not self.average_steps:
            return self.p
        return self.uncorrected_average / (1 - self.ema**self.average_steps)


class ReferenceOptimizer:
    def __init__(self, parameters, clip_norm=None, nonfinite="raise"):
        self.parameters, self.clip_norm, self.nonfinite = parameters, clip_norm, nonfinite
        self.step_count = self.skipped_steps = 0
        self.grad_norm = None

    def accumulate(self, grads):
        for name, gradient in grads.items():
            if gradient is not None and not self.parameters[name].frozen:
                self.parameters[name].accumulated.append(gradient)

    @np.errstate(all="ignore")
    def step(self, grads, grad_scale=1.0):
        """Returns whether the step should raise FloatingPointError."""
        self.accumulate(grads)
        jobs = []
        for parameter in self.parameters.values():
            gradients, parameter.accumulated = parameter.accumulated, []
            if gradients and not parameter.frozen:
                g, present = parameter.densified(gradients)
                jobs.append((parameter, g * grad_scale, present))
        self.grad_norm = math.sqrt(sum(np.sum(g * g) for _, g, _ in jobs))

        guarded = self.nonfinite != "propagate" and not math.isfinite(self.grad_norm)
        if guarded and self.nonfinite == "skip":
            self.skipped_steps += 1
            return False
        if guarded:
            return True

        factor = 1.0
        if self.clip_norm is not None and not self.grad_norm <= self.clip_norm:
            factor = self.clip_norm / self.grad_norm
        for parameter, g, present in jobs:
            parameter.update(g * factor, present)
        for parameter in self.parameters.values():
            parameter.advance_average()
        self.step_count += 1
        return False

    def assert_matches(self, opt, params):
        assert (opt.step_count, opt.skipped_steps) == (self.step_count, self.skipped_steps)
        entries = opt.state_dict()["state"]
        for name, expected in self.parameters.items():
            assert entries[name]["count"] == expected.count
            assert_close(params[name], expected.p)
            state = [] if expected.frozen and not expected.count else expected.state
            for (key, array), values in zip(slots_of(entries[name]).items(), state, strict=True):
                if key == "z_offset":
                    values = values - expected.p if expected.count else 0
                assert_close(array, values)
        averages = isinstance(opt, fo.ScheduleFreeAdamW)
        if averages or any(parameter.ema is not None for parameter in self.parameters.values()):
            with opt.averaged():
                for name, expected in self.parameters.items():
                    assert_close(params[name], expected.average)


def assert_close(actual, expected):
    """For several steps on values near 1. The sharper bound of one step is in test_accuracy.py."""
    tolerance = 1e-12 if actual.dtype == np.float64 else 2e-5
    np.testing.assert_allclose(widened(actual), expected, rtol=tolerance, atol=tolerance)
