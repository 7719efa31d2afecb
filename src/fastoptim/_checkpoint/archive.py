"""A snapshot as an .npz file: a JSON manifest, and a member for each array."""

import errno
import io
import json
import math
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar, cast

import numpy as np

from fastoptim._checkpoint import npy, streams

FORMAT = "fastoptim checkpoint"

# An array this small takes about as much memory as its entry in the archive's directory.
_SMALL_BYTES = 1024
# A compressed manifest may grow to this size, or by this factor.
_MANIFEST_BYTES, _MANIFEST_GROWTH = 2**22, 100

_T = TypeVar("_T")


class _ZipFile(zipfile.ZipFile):
    # Python discards a KeyboardInterrupt that lands in a finalizer. ZipFile's has nothing to close
    # here, so a built-in takes its place: no signal handler runs inside one.
    __del__: Any = tuple


def write(file: IO[bytes], snapshot: Mapping[str, Any]) -> None:
    members, entries = {}, {}
    for i, (name, entry) in enumerate(snapshot["state"].items()):
        entries[name] = dict(entry)
        for key, value in entry.items():
            if isinstance(value, np.ndarray):
                entries[name][key] = member = f"{i}.{key}"
                members[member] = value
    text = json.dumps({"format": FORMAT, **snapshot, "state": entries}).encode()
    members = {"manifest": np.frombuffer(text, np.uint8), **members}

    # No `with`: closing a half-written archive raises an error that would hide the first one.
    stream = streams.Writer(file)
    try:
        archive = _ZipFile(cast(IO[bytes], stream), "w")
        for member, array in members.items():
            output = archive.open(f"{member}.npy", "w", force_zip64=array.nbytes > 2**30)
            npy.write(output, array)
            output.close()
        archive.close()
    finally:
        stream.file = None  # An open member writes its trailer when it is collected.


def _or_damaged(read: Callable[..., _T], *arguments: Any) -> _T:
    """zipfile, its decompressors and the .npy parser raise a dozen types between them."""
    try:
        return read(*arguments)
    except (MemoryError, TimeoutError):
        raise
    except Exception as error:
        # A failing disk says nothing of the contents. EINVAL is a seek to a damaged offset.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise ValueError(f"the file is truncated or damaged ({error})") from error


class Archive:
    """A file opened for reading. In `snapshot`, each array's place holds its member's name."""

    def __init__(self, file: IO[bytes]) -> None:
        position, start = file.tell(), file.read(2)
        if not b"PK".startswith(start):
            raise ValueError("it is not a fastoptim checkpoint (it is not an .npz file)")
        self._file, self._zip = file, _or_damaged(_ZipFile, file)
        # zipfile finds the last archive of a file, wherever the file stood.
        if start and all(member.header_offset != position for member in self._zip.infolist()):
            raise ValueError("the file is truncated or damaged, or holds more than one checkpoint")
        self.snapshot = self._manifest()

    def verified(self, member: Any, check: Callable[[npy.Header], None]) -> npy.Stored:
        """Has `check` accept a member's header, then verifies its length and checksum."""
        name = f"{member}.npy"
        with _or_damaged(self._zip.open, name) as file:
            header = _or_damaged(npy.read_header, file)
            check(header)
            size = math.prod(header.shape) * header.dtype.itemsize
            data = _or_damaged(_verify, file, size)
        if data is not None:
            return npy.Stored(io.BytesIO(data), 0, header)
        if self._zip.getinfo(name).compress_type == zipfile.ZIP_STORED:
            # The data ends where zipfile stopped, and reading it there saves a second checksum.
            return npy.Stored(self._file, self._file.tell() - size, header)
        return npy.Stored(self._zip.open(name), self._zip.getinfo(name).file_size - size, header)

    def _manifest(self) -> dict[str, Any]:
        try:
            stored = self._zip.getinfo("manifest.npy")
        except KeyError:
            raise ValueError("it is not a fastoptim checkpoint (it has no manifest)") from None
        with _or_damaged(self._zip.open, stored) as file:
            header = _or_damaged(npy.read_header, file)
            if header.dtype != np.uint8:
                raise ValueError("it is not a fastoptim checkpoint (its manifest is not text)")
            size = math.prod(header.shape)
            if not 0 <= size <= _MANIFEST_BYTES + _MANIFEST_GROWTH * stored.compress_size:
                raise ValueError(f"its manifest is too large for the file ({size:,} bytes)")
            # Reading past the end has zipfile verify the checksum.
            manifest = _or_damaged(json.loads, _or_damaged(file.read, size + 1))
        if not isinstance(manifest, dict) or manifest.pop("format", None) != FORMAT:
            raise ValueError("it is not a fastoptim checkpoint")
        return manifest


def _verify(file: IO[bytes], size: int) -> bytes | None:
    """Reads to the end, where zipfile compares checksums. Returns the data if it is small."""
    data = file.read(npy.PIECE_BYTES)
    found = len(data)
    while found <= size and (piece := file.read(npy.PIECE_BYTES)):
        found += len(piece)
    if found != size:
        raise ValueError("an array's length is not what its header says")
    return data if size <= _SMALL_BYTES else None
