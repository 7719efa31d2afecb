"""Whole training runs. A turn is one run, from building the optimizer to the last step."""

import gc
import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import memory
from benchmarks.harness.timing import Trial, Turn
from benchmarks.workloads import Factors, Workload
from benchmarks.workloads.steps import Factory
from fastoptim.training import minibatches, softmax_cross_entropy

# What trains a new model, and what then gives its loss.
Run = tuple[Callable[[], object], Callable[[], float]]


class Training(Trial):
    """A subclass says how to train a new model. Only the training is timed."""

    def new_run(self) -> Run:
        raise NotImplementedError

    def check(self) -> None:
        """The race compares the contenders' final losses."""

    def turn(self, seconds: float, statistic: str) -> Turn:
        gc.collect()
        train, final_loss = self.new_run()
        memory.reset_peak()
        cpu, start = time.process_time(), time.perf_counter()
        train()
        elapsed = time.perf_counter() - start
        cores, peak = (time.process_time() - cpu) / elapsed, memory.peak()
        return Turn(elapsed, elapsed, cores, peak, final_loss())


class Demo(Training):
    """The network, the data and the settings of `make demo`. Its loss is the held-out one."""

    def __init__(self, workload: Workload, factory: Factory) -> None:
        self.workload, self.factory = workload, factory

    def new_run(self) -> Run:
        from examples import digits

        rng = np.random.default_rng(0)
        layers, data = digits.initial_layers(rng), (digits.x_train, digits.y_train)

        def train() -> None:
            stepper = self.factory(self.workload, [p for layer in layers for p in layer.values()])
            product = Factors if stepper.takes_factors else digits.stored
            for _ in range(digits.EPOCHS):
                for x, y in minibatches(*data, batch_size=digits.BATCH, rng=rng):
                    factors = digits.backward(layers, x, y)
                    stepper.feed([g for h, d in factors for g in (product(h, d), d.sum(0))])
                    stepper.step()

        def loss() -> float:
            logits = digits.forward(layers, digits.x_test)[-1]
            return float(softmax_cross_entropy(logits, digits.y_test)[0])

        return train, loss


class TorchTask(Training):
    """One of `torch_tasks`. Its loss is the held-out one."""

    def __init__(self, workload: Workload, factory: Factory) -> None:
        self.workload, self.factory = workload, factory

    def new_run(self) -> Run:
        import torch

        from benchmarks.workloads import torch_tasks

        w = self.workload
        torch.manual_seed(0)
        task = getattr(torch_tasks, w.model)()

        def train() -> None:
            stepper = self.factory(w, list(task.model.parameters()))
            stepper.attach(task.model)
            task.train(stepper.optimizer, w.steps, w.batch, w.options["lr"])

        return train, lambda: task.loss_on(task.held_out, 4 if w.model == "distilgpt2" else 500)
