"""Lets threadpoolctl list and limit the pool."""

import threadpoolctl

from fastoptim import _fastoptim


class PoolController(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "fastoptim"
    filename_prefixes = ("_fastoptim",)
    check_symbols = ("fastoptim_get_num_threads",)

    def get_num_threads(self) -> int:
        return _fastoptim.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        _fastoptim.set_num_threads(num_threads)

    def get_version(self) -> str:
        return _fastoptim.VERSION


threadpoolctl.register(PoolController)
