"""Trains a recommender with dense Adam: with torch's optimizer, then with rows that wait.

    pip install torch
    python examples/recommender.py

The data are made up. Each user likes one genre, and some of its items are far more popular than
others. The model learns to score an item that a user chose above a random one.
"""

import time

import torch
from torch import nn

import fastoptim.torch

USERS, ITEMS, GENRES, WIDTH = 100_000, 100_000, 20, 64
STEPS, BATCH, RATE = 400, 1024, 0.01


class Ranker(nn.Module):
    def __init__(self, users, items, sparse=False):
        super().__init__()
        self.users = nn.Embedding(users, WIDTH, sparse=sparse)
        self.items = nn.Embedding(items, WIDTH, sparse=sparse)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1)

    def forward(self, users, chosen, others):
        """The pairwise ranking loss."""
        margins = (self.users(users) * (self.items(chosen) - self.items(others))).sum(-1)
        return nn.functional.softplus(-margins).mean()


def triples(count):
    """Users, an item that each chose, and a random item. A few users make most of the choices."""
    users = (USERS * torch.rand(count) ** 4).long()
    ranks = (ITEMS // GENRES * torch.rand(count) ** 4).long()
    return users, ranks * GENRES + users % GENRES, torch.randint(ITEMS, (count,))


def new_run():
    """A new model, its training batches, and held-out triples."""
    torch.manual_seed(0)
    return Ranker(USERS, ITEMS), [triples(BATCH) for _ in range(STEPS)], triples(10_000)


def train(model, batches, ours):
    if ours:
        fastoptim.torch.defer_gradients(model, lazy=True)
        optimizer = fastoptim.torch.Adam(model.parameters(), lr=RATE)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
    return model.state_dict()  # This reads the whole tables, so every row catches up.


if __name__ == "__main__":
    for name, ours in (("torch, fused", False), ("fastoptim", True)):
        model, batches, held_out = new_run()
        start = time.perf_counter()
        train(model, batches, ours)
        seconds = time.perf_counter() - start
        print(f"{name:12} {seconds:5.2f} s, held-out loss {model(*held_out).item():.5f}")
