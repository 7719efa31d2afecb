"""The checkpoint file. docs/checkpoints.md describes the format."""

import contextlib
import errno
import json
import math
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastoptim._fastoptim import subject
from fastoptim._types import Array
from fastoptim.optimizers.state import BFLOAT16_BITS, State, require_like, require_same_keys

FORMAT = "fastoptim checkpoint"
VERSION = 1

# A manifest takes about 200 bytes a parameter, and JSON at most 12 for a character of a name.
_MANIFEST_BYTES = 2**22
_MANIFEST_BYTES_PER_PARAMETER = 1024


def storable(weights: Array) -> Array:
    """A view that the .npy format can describe."""
    plain = np.asarray(weights)
    return plain.view(BFLOAT16_BITS) if plain.itemsize == 2 else plain


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and on disk."""
    target = Path(os.path.realpath(os.fsdecode(path)))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {os.fspath(path)!r}: it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):  # A rename would not ask.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    draft = target.with_name(f".fastoptim-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def save(
    path: str | os.PathLike[str], snapshot: Mapping[str, Any], weights: Mapping[str, Array]
) -> None:
    members: dict[str, Any] = {}
    entries = {}
    for i, (name, entry) in enumerate(snapshot["state"].items()):
        entries[name] = {"weights": storable(weights[name]), **entry}
        for key, value in entries[name].items():
            if isinstance(value, np.ndarray):
                entries[name][key] = member = f"{i}.{key}"
                members[member] = value
    manifest = json.dumps({"format": FORMAT, "version": VERSION, **snapshot, "state": entries})
    with _replacing(path) as file:
        np.savez(file, manifest=np.frombuffer(manifest.encode(), np.uint8), **members)


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    """zipfile, its decompressors and the .npy parser raise a dozen types between them."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"the file is truncated or damaged ({error})") from error


def _header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    with _reporting_damage(), archive.open(f"{member}.npy") as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError(f"{member} is not in version 1.0 of the .npy format")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        return shape, dtype


def _array(archive: zipfile.ZipFile, member: str) -> Array:
    with _reporting_damage(), archive.open(f"{member}.npy") as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):  # Reaching the end is also what verifies the checksum.
            raise ValueError(f"{member} is longer than its header says")
        return array


def _manifest(archive: zipfile.ZipFile, names: Mapping[str, Any]) -> dict[str, Any]:
    if "manifest.npy" not in archive.namelist():
        raise ValueError("it is not a fastoptim checkpoint (it has no manifest)")
    shape, dtype = _header(archive, "manifest")
    if dtype != np.uint8:
        raise ValueError("it is not a fastoptim checkpoint (its manifest is not text)")
    limit = _MANIFEST_BYTES + sum(_MANIFEST_BYTES_PER_PARAMETER + 12 * len(name) for name in names)
    if math.prod(shape) > limit:
        raise ValueError(f"its manifest is too large for these parameters (over {limit:,} bytes)")
    text = _array(archive, "manifest").tobytes()
    with _reporting_damage():
        manifest = json.loads(text)
    if not isinstance(manifest, dict) or manifest.pop("format", None) != FORMAT:
        raise ValueError("it is not a fastoptim checkpoint")
    version = manifest.pop("version", None)
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"it has format version {version}, and needs a newer fastoptim")
    if version != VERSION:
        raise ValueError(f"it has an unknown format version, {version!r}")
    return manifest


def load(
    path: str | os.PathLike[str], optimizer: str, state: State, weights: Mapping[str, Array]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Returns the snapshot and the weights. It allocates only arrays like the optimizer's."""
    with open(os.fspath(path), "rb") as file:
        start = file.read(2)
        if not b"PK".startswith(start):
            raise ValueError("it is not a fastoptim checkpoint (it is not an .npz file)")
        with _reporting_damage():
            archive = zipfile.ZipFile(file)
        snapshot = _manifest(archive, weights)
        require_same_optimizer(snapshot.get("optimizer"), optimizer)
        require_same_keys(snapshot.get("state"), weights, "parameter", "it")

        saved_weights = {}
        for name, entry in snapshot["state"].items():
            parameter = subject("parameter", name)
            if not isinstance(entry, dict) or "weights" not in entry:
                raise ValueError(f"it lacks the weights of {parameter}")
            member = entry.pop("weights")
            require_like(*_header(archive, member), storable(weights[name]), parameter)
            saved_weights[name] = _array(archive, member)
            for key, like in state.expected(name, entry).items():
                require_like(*_header(archive, entry[key]), like, f"{key!r} of {parameter}")
                entry[key] = _array(archive, entry[key])
    return snapshot, saved_weights


def require_same_optimizer(saved: Any, live: str) -> None:
    if not isinstance(saved, str) or saved != live:
        raise ValueError(f"it was saved by {saved} but this optimizer is {live}")
