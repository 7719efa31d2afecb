"""DeepSpeed's CPU optimizers, which it compiles for this CPU on first use."""

import functools
import os
from typing import Any

import cpuinfo
import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder.builder import OpBuilder
from torch.utils.cpp_extension import get_default_build_root

from benchmarks.contenders.with_torch import Torch
from benchmarks.harness import avx2
from benchmarks.workloads import CLIP_NORM

# Every DeepSpeedCPUAdam that is built asks for this, and the answer takes a second.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)

if avx2.is_held():  # DeepSpeed has no setting for this. The build gets a cache of its own.
    OpBuilder.cpu_arch = lambda self: avx2.MARCH
    OpBuilder.simd_width = lambda self: "-D__AVX256__"
    cache = os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()
    os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(cache, f"avx2-torch-{torch.__version__}")


class DeepSpeed(Torch):
    def build(self, options: dict[str, Any]) -> torch.optim.Optimizer:
        if self.workload.rule == "adagrad":
            return DeepSpeedCPUAdagrad(self.params, **options)
        full_precision = self.workload.state_dtype is None
        return DeepSpeedCPUAdam(self.params, fp32_optimizer_states=full_precision, **options)

    def clipped_step(self) -> None:
        """DeepSpeed can scale the gradients inside its step, which saves a pass."""
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.params]).item()
        self.optimizer.step(grad_scale=min(1.0, CLIP_NORM / norm))
