"""optax without JAX's hand-over to another thread, which is faster on some rows."""

import jax

from benchmarks.contenders.with_optax import Optax

__all__ = ["Optax"]

jax.config.update("jax_cpu_enable_async_dispatch", False)  # Read once in a process.
