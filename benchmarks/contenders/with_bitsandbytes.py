"""bitsandbytes' 8-bit AdamW, on its CPU backend."""

from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit

from benchmarks.contenders.with_torch import Torch


class Bitsandbytes(Torch):
    def build(self, options: dict[str, Any]) -> torch.optim.Optimizer:
        return AdamW8bit(self.params, **{"weight_decay": 0} | options)
