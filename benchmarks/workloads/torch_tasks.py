"""Real training tasks in torch, for whole runs and for the study of convergence."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fastoptim import schedules

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
TEXT = " ".join(" ".join(topics.values()).split())  # Python's built-in help


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[torch.Tensor], torch.Tensor]  # of a batch of samples
    samples: torch.Tensor
    held_out: torch.Tensor

    def train(self, optimizer: torch.optim.Optimizer, steps: int, batch: int, lr: float) -> None:
        """The rate warms up to `lr` for a tenth of the steps, and then follows a cosine."""
        warm = steps // 10
        rate = schedules.warmup(schedules.cosine(lr, steps - warm), warm)
        (group,) = optimizer.param_groups
        for k, chosen in enumerate(torch.randint(len(self.samples), (steps, batch))):
            group["lr"] = rate(k)
            optimizer.zero_grad()
            self.loss(self.samples[chosen]).backward()
            optimizer.step()

    @torch.no_grad()
    def loss_on(self, samples: torch.Tensor, count: int) -> float:
        """The loss on about that many, evenly spaced."""
        return self.loss(samples[:: max(1, len(samples) // count)]).item()


def _windows(codes: Any, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Every stretch of that length, for training and from the last tenth, which is held out."""
    train, held_out = torch.as_tensor(codes).tensor_split([len(codes) * 9 // 10])
    return train.unfold(0, length, 1), held_out.unfold(0, length, 1)


class Transformer(nn.Module):
    """Predicts each next byte."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        h = self.tokens(x) + self.places.weight
        for block in self.blocks:
            h = block(h, mask, is_causal=True)
        return self.head(h)


def transformer(dtype: torch.dtype = torch.float32) -> Task:
    """It computes in float32, whatever the weights' dtype."""
    symbols, codes = np.unique(np.frombuffer(TEXT.encode(), np.uint8), return_inverse=True)
    model = Transformer(len(symbols)).to(dtype)

    def widened(x: torch.Tensor) -> torch.Tensor:
        weights = {name: p.float() for name, p in model.named_parameters()}
        return torch.func.functional_call(model, weights, x)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        logits = (model if dtype is torch.float32 else widened)(batch[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    return Task(model, loss, *_windows(codes, CONTEXT + 1))


def embeddings() -> Task:
    """Skip-gram with negative sampling. Most words are rare, so most rows are seldom updated."""
    words, codes = np.unique(TEXT.lower().split(), return_inverse=True)
    tables = nn.ModuleList(nn.Embedding(len(words), WIDTH, sparse=True) for _ in range(2))
    for table in tables:
        nn.init.normal_(table.weight, std=0.1)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        """The first word of a window tells the next four from those of another window."""
        others = torch.cat([batch[:, 1:], batch[:, 1:].roll(len(batch) // 2, 0)], dim=1)
        scores = (tables[0](batch[:, :1]) * tables[1](others)).sum(-1)
        return nn.functional.softplus(torch.cat([-scores[:, :4], scores[:, 4:]])).mean()

    return Task(tables, loss, *_windows(codes, 5))


def distilgpt2() -> Task:
    """Every weight is tuned. Dropout is off."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    codes = AutoTokenizer.from_pretrained(name)(TEXT, verbose=False)["input_ids"]
    return Task(model, lambda batch: model(batch, labels=batch).loss, *_windows(codes, CONTEXT))


def wide_mlp() -> Task:
    """Three hidden layers of 2,048 on digits. A sample is its number."""
    from examples.digits import x_train, y_train

    images, labels = torch.from_numpy(x_train), torch.from_numpy(y_train)
    hidden = (layer for n in (64, 2048, 2048) for layer in (nn.Linear(n, 2048), nn.ReLU()))
    model = nn.Sequential(*hidden, nn.Linear(2048, 10))

    def loss(batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images[batch]), labels[batch])

    return Task(model, loss, *torch.arange(len(labels)).tensor_split([len(labels) * 9 // 10]))
