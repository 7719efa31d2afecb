"""A whole torch iteration on pooled bags of embeddings, under row-wise Adagrad."""

import itertools

import torch
from torch import Tensor, nn

import fastoptim.torch as ft
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.workloads import Workload
from benchmarks.workloads.merging import draw_ids

LR, EPS, BAG = 0.01, 1e-8, 20


class Bags(Trial):
    """Each iteration gets fresh ids. A subclass has the `table`, and says how to `train` it."""

    table: Tensor

    def __init__(self, workload: Workload) -> None:
        ((self.height, self.width),), count = workload.shapes, workload.batch * BAG
        ids = torch.from_numpy(draw_ids(self.height, workload.options["is_skewed"]))
        self.batches = itertools.cycle(ids.split(count)[:-1])
        self.offsets = torch.arange(0, count + 1, BAG)
        torch.manual_seed(0)
        self.target = torch.randn(workload.batch, self.width)

    def train(self, ids: Tensor) -> None:
        raise NotImplementedError

    def backward(self, pooled: Tensor) -> None:
        nn.functional.mse_loss(pooled, self.target, reduction="sum").backward()

    def step(self) -> None:
        self.train(next(self.batches))

    def check(self) -> None:
        batches = torch.stack(list(itertools.islice(self.batches, 2)))
        rows, places = batches.unique(return_inverse=True)
        self.table.detach().fill_(0)
        expected, sums = torch.zeros(len(rows), self.width), torch.zeros(len(rows), 1)
        for ids, own in zip(batches, places, strict=True):
            self.train(ids)
            errors = 2 * (expected[own.view(-1, BAG)].sum(1) - self.target)
            g = torch.zeros_like(expected).index_add_(0, own, errors.repeat_interleave(BAG, 0))
            sums += g.square().mean(1, keepdim=True)
            expected -= LR * g / (sums.sqrt() + EPS)
        if not torch.allclose(self.table.detach()[rows], expected, atol=1e-3 * LR):
            raise WrongResultError("its weights are not those of row-wise Adagrad")


class Ours(Bags):
    def __init__(self, workload: Workload, defers: bool = True) -> None:
        super().__init__(workload)
        self.layer = nn.EmbeddingBag.from_pretrained(
            torch.empty(self.height, self.width),
            freeze=False,
            mode="sum",
            sparse=True,
            include_last_offset=True,
        )
        self.table = self.layer.weight
        self.optimizer = ft.Adagrad([self.table], LR, eps=EPS, rowwise=True)
        if defers:
            ft.defer_gradients(self.layer)

    def train(self, ids: Tensor) -> None:
        self.optimizer.zero_grad()
        self.backward(self.layer(ids, self.offsets))
        self.optimizer.step()


class Fbgemm(Bags):
    """Its backward pass takes the step."""

    def __init__(self, workload: Workload) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        super().__init__(workload)
        self.layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(self.height, self.width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LR,
            eps=EPS,
        )
        (self.table,) = self.layer.split_embedding_weights()

    def train(self, ids: Tensor) -> None:
        self.backward(self.layer(ids, self.offsets))
