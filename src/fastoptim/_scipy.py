"""SciPy, which is optional and so is imported on first use."""

import importlib
from types import ModuleType


def load(module: str) -> ModuleType:
    try:
        importlib.import_module("scipy")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "this function needs SciPy, which is optional: run `pip install scipy`, "
            "or `pip install '.[scipy]'` in a clone of fastoptim",
            name="scipy",
        ) from error
    return importlib.import_module(f"scipy.{module}")
