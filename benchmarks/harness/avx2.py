"""Holds every contender to AVX2, as on a CPU that has nothing wider."""

import os
import re
from pathlib import Path

import numpy as np

MARCH = "-march=x86-64-v3"  # AVX2, FMA and F16C, for what is compiled during a run.


def hold() -> None:
    """Takes effect in the processes that start afterwards."""
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    wider = [name for name in found if name.startswith(("AVX512", "X86_V4"))]
    os.environ.update(
        FASTOPTIM_ISA="avx2",
        NPY_DISABLE_CPU_FEATURES=" ".join(wider),
        OPENBLAS_CORETYPE="Haswell",
        ATEN_CPU_CAPABILITY="avx2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
        NUMBA_CPU_NAME="x86-64-v3",
        NUMBA_CPU_FEATURES="",  # If this were unset, numba would add this CPU's own features.
    )


def is_held() -> bool:
    return os.environ.get("FASTOPTIM_ISA") == "avx2"


def has_bfloat16_units() -> bool:
    """Whether torch may multiply with them. Only Linux is asked; elsewhere they are assumed."""
    flags = Path("/proc/cpuinfo")
    return not is_held() and (not flags.exists() or bool(re.search(r"bf16\b", flags.read_text())))
