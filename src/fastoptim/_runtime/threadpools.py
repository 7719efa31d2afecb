"""Lets threadpoolctl list and limit the pool."""

import threadpoolctl

from fastoptim._core import runtime


class _AutoCount(int):
    """A count that follows the affinity mask, and does so again when threadpoolctl restores it."""

    limit: int


class PoolController(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "fastoptim"
    filename_prefixes = ("libfastoptim", "fastoptim")
    check_symbols = ("fastoptim_get_num_threads",)

    def get_num_threads(self) -> int:
        if not (limit := runtime.get_auto_threads()):
            return runtime.get_num_threads()
        count = _AutoCount(runtime.get_num_threads())
        count.limit = limit
        return count

    def set_num_threads(self, num_threads: int) -> None:
        if isinstance(num_threads, _AutoCount):
            runtime.set_auto_threads(num_threads.limit)
        else:
            runtime.set_num_threads(num_threads)

    def get_version(self) -> str:
        return runtime.VERSION


threadpoolctl.register(PoolController)
