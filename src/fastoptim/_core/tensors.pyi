from collections.abc import Callable
from typing import Any, final

@final
class TensorReader:
    def __init__(self, tensor_type: type, **functions: Callable[[Any], Any]) -> None: ...
