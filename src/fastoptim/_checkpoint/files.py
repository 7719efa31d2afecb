"""Opening what a user gives to `save` or `load`: a path or a binary file object."""

import contextlib
import errno
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

from fastoptim._checkpoint import streams

if sys.platform != "win32":
    import fcntl

File: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]

_PATHS = (str, bytes, os.PathLike)


def name_of(file: File) -> str:
    return repr(os.fspath(file)) if isinstance(file, _PATHS) else "the file"


@contextlib.contextmanager
def for_reading(file: File) -> Iterator[IO[bytes]]:
    """Yields a file that can seek, since `load` reads it twice."""
    with contextlib.ExitStack() as stack:
        if isinstance(file, _PATHS):
            file = stack.enter_context(open(file, "rb"))
            stack.enter_context(_unchanged(file))
        else:
            _require_binary(file, "read")
            file = cast(IO[bytes], streams.Reader(file))
        if not (hasattr(file, "seekable") and file.seekable()):
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
            file.seek(0)
        yield file


@contextlib.contextmanager
def _unchanged(file: IO[bytes]) -> Iterator[None]:
    before = os.fstat(file.fileno())
    yield
    if stat.S_ISREG(before.st_mode) and os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
        raise OSError("the file was overwritten during the load, which may have mixed the two")


def for_writing(file: File) -> contextlib.AbstractContextManager[IO[bytes]]:
    if isinstance(file, _PATHS):
        return _replacing(file)
    _require_binary(file, "write")
    return contextlib.nullcontext(file)


def _require_binary(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"expected a path, or a file opened in binary mode, not {file!r}")


@contextlib.contextmanager
def _replacing(path: str | bytes | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` once it is whole and on disk."""
    target = Path(os.path.realpath(os.fsdecode(path)))
    exists = target.exists()
    if exists and not target.is_file():
        raise OSError(f"cannot save to {os.fspath(path)!r}: it is not a regular file")
    if exists and not os.access(target, os.W_OK):  # A rename would not ask.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    mode = stat.S_IMODE(target.stat().st_mode) if exists else 0o666
    draft = target.with_name(f".fastoptim-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if exists:
                # This undoes the umask. CIFS, WSL and gcsfuse refuse it.
                with contextlib.suppress(OSError):
                    os.chmod(draft, mode)
            yield file
            file.flush()
            _sync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None:  # Not the system's, but a signal handler's TimeoutError, say.
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    # The rename is on disk once its folder is. Windows cannot open a folder.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            _sync(folder)
        finally:
            os.close(folder)


def _sync(descriptor: int) -> None:
    # On macOS fsync stops at the drive's cache. Network volumes refuse the full one.
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
