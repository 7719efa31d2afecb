"""A user's file object as zipfile needs it: every read and write is whole.

An unbuffered file, a socket or a pipe may take or give fewer bytes than asked, which zipfile does
not notice. `io`'s buffered classes would close the user's file when they are collected.
"""

import errno
import io
from typing import IO


def _would_block() -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "the file is not ready; open it in blocking mode")


class Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        pieces = []
        while size:
            piece: bytes | None = self._file.read(size)
            if piece is None:
                raise _would_block()
            if not piece:
                break
            pieces.append(piece)
            size = size - len(piece) if size > 0 else size
        return b"".join(pieces)


class Writer:
    """It has no `seek`, so zipfile only appends, which suits pipes, compressors and mode "ab"."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file: IO[bytes] | None = file
        """Once this is None, writes are dropped."""

    def write(self, data: bytes) -> int:
        rest: bytes | memoryview = data
        while rest and self.file is not None:
            written: int | None = self.file.write(rest)
            if written is None and not isinstance(self.file, io.RawIOBase):
                break  # Many classes that users write take everything, and return nothing.
            if written is None:
                raise _would_block()
            if written <= 0:
                raise OSError(errno.EIO, "the file takes no more bytes")
            rest = memoryview(rest)[written:]
        return len(data)

    def flush(self) -> None:
        if self.file is not None and hasattr(self.file, "flush"):
            self.file.flush()
