"""Models that are split among processes, optimizers or calls. Only `hosts` is always imported."""
