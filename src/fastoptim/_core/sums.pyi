from typing import Any, final

from fastoptim._core.records import Record

@final
class MicroBatches(Record):
    def parts(self) -> tuple[Any, Any, Any]: ...
    def set_parts(self, parameter: Record, dense: Any, ids: Any, values: Any) -> None: ...
