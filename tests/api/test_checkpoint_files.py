"""`save` and `load` against the file system, and against files that are damaged or foreign."""

import errno
import fcntl
import gzip
import io
import json
import math
import os
import pickle
import signal
import stat
import tempfile
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from observing import bits, refused, run_python, traced_memory

import fastoptim as fo
from fastoptim._checkpoint.npy import Stored


def fresh(names=("W",), steps=0, cls=fo.Momentum, shape=(2, 3), dtype=np.float32, **options):
    params = {name: np.full(shape, i + 1, dtype) for i, name in enumerate(names)}
    opt = cls(params, **options)
    for _ in range(steps):
        opt.step({name: p + 1 for name, p in params.items()})
    return params, opt


SAVED = bits(fresh(steps=2))


@pytest.fixture
def path(tmp_path):
    fresh(steps=2)[1].save(tmp_path / "run")
    return tmp_path / "run"


def loaded(path):
    params, opt = fresh()
    opt.load(path)
    return bits([params, opt])


def assert_refused(path, message, **options):
    params, opt = fresh(**options)
    with refused(ValueError, message, params, opt):
        opt.load(path)


@pytest.mark.parametrize("name", ["run", "run.npz", "run.v1.ckpt", "épreuve 一", "n" * 255])
@pytest.mark.parametrize("kind", [str, os.fsencode])
def test_save_writes_exactly_the_path(tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    fresh(steps=1)[1].save(kind(name))
    fresh(steps=2)[1].save(kind(name))
    assert os.listdir() == [name]
    assert loaded(kind(name)) == SAVED


def test_load_writes_in_place_and_only_inside_the_view(path):
    buffer = np.zeros((3, 4), np.float32)
    fo.Momentum({"W": buffer.T[::-2]}).load(path)
    assert bits({"W": buffer.T[::-2]}) == SAVED[0]
    assert not buffer[:, ::2].any()


def test_any_name_survives(tmp_path):
    names = ["", "a/b", "../up", "/", "a.npy", "manifest", "0.v", "file", "allow_pickle", "W", "w"]
    names += ["权重", "é", "e\u0301", "\ud800", '\0\n\\"', " ", "x" * 70_000, 3, -1, (1, 2), None]
    saved, (params, opt) = fresh(names, steps=2), fresh(names[::-1])
    saved[1].save(tmp_path / "run")
    opt.load(tmp_path / "run")
    assert bits([params, opt]) == bits(saved)


def test_save_follows_a_symlink(path):
    link = path.with_name("latest")
    link.symlink_to("new")
    for steps in (1, 2):
        fresh(steps=steps)[1].save(link)
    assert link.is_symlink()
    assert loaded(path.with_name("new")) == SAVED


def test_save_keeps_permissions_and_obeys_the_umask(path):
    path.chmod(0o600)
    before = os.umask(0o027)
    try:
        fresh()[1].save(path)
        fresh()[1].save(path.with_name("new"))
    finally:
        os.umask(before)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.with_name("new"))] == [0o600, 0o640]


def test_save_does_not_replace_a_read_only_file():
    code = """
        import os, sys, numpy as np, fastoptim as fo
        opt = fo.SGD(np.ones(1))
        opt.save(sys.argv[1] + "/first")
        if os.geteuid() == 0:
            os.setuid(65534)  # Permissions do not hold for root.
        opt.save(sys.argv[1] + "/best")
        os.chmod(sys.argv[1] + "/best", 0o444)
        try:
            opt.save(sys.argv[1] + "/best")
        except PermissionError as error:
            print(error.filename)
    """
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        assert run_python(code, folder) == f"{folder}/best"


def test_save_works_where_chmod_is_refused_and_keeps_a_private_file_private(path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    path.chmod(0o600)
    monkeypatch.setattr(os, "chmod", refuse)
    fresh(steps=1)[1].save(path)
    assert loaded(path) == bits(fresh(steps=1))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("supported", [True, False])
def test_save_asks_for_a_full_sync_where_the_system_has_one(path, monkeypatch, supported):
    calls = []

    def full_sync(descriptor, command):
        if not supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        calls.append(command)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    fresh()[1].save(path)
    assert calls == [51 if supported else "fsync"] * 2  # the file, and its folder


@pytest.mark.parametrize(("opener", "mode"), [(open, "wb"), (open, "ab"), (gzip.open, "wb")])
def test_a_file_object_is_used_from_where_it_stands_and_left_open(tmp_path, opener, mode):
    with opener(tmp_path / "run", mode) as file:
        file.write(b"header")
        fresh(steps=2)[1].save(file)
        assert not file.closed
    with opener(tmp_path / "run", "rb") as file:
        assert file.read(6) == b"header"
        assert loaded(file) == SAVED
        assert not file.closed


def test_a_pipe_carries_a_checkpoint():
    source, sink = os.pipe()

    def send():
        with open(sink, "wb") as file:
            fresh(steps=2)[1].save(file)

    sender = threading.Thread(target=send)
    sender.start()
    with open(source, "rb") as file:
        assert loaded(file) == SAVED
    sender.join()


class Trickle(io.RawIOBase):
    """An unbuffered file that moves at most `most` bytes a call, and gives `then` after `limit`."""

    def __init__(self, data=b"", most=7, limit=math.inf, then=None, seekable=True):
        self.data, self.most, self.limit, self.then = io.BytesIO(data), most, limit, then
        self.seek, self.tell, self.seekable = self.data.seek, self.data.tell, lambda: seekable

    def move(self, method, buffer):
        self.limit -= min(self.most, len(buffer))
        if self.limit >= 0:
            return method(memoryview(buffer)[: self.most])
        if isinstance(self.then, Exception):
            raise self.then
        return self.then

    def write(self, buffer):
        return self.move(self.data.write, buffer)

    def readinto(self, buffer):
        return self.move(self.data.readinto, buffer)


@pytest.mark.parametrize("seekable", [True, False])
@pytest.mark.parametrize(("most", "shape"), [(1, (2, 3)), (1000, (2, 100_000))])
def test_short_writes_and_reads_are_completed(most, shape, seekable):
    saved, (params, opt) = fresh(steps=2, shape=shape), fresh(shape=shape)
    saved[1].save(file := Trickle(most=most))
    opt.load(Trickle(file.data.getvalue(), most, seekable=seekable))
    assert bits([params, opt]) == bits(saved)


@pytest.mark.parametrize(
    ("then", "message"),
    [(None, "not ready"), (0, "takes no more"), (OSError(errno.ENOSPC, "No space"), "No space")],
)
@pytest.mark.parametrize("limit", [0, 100, 1000])
def test_a_file_that_stops_taking_bytes_is_an_error(then, message, limit):
    with pytest.raises(OSError, match=message):
        fresh()[1].save(Trickle(limit=limit, then=then))


@pytest.mark.parametrize("seekable", [True, False])
@pytest.mark.parametrize(
    ("then", "message"), [(None, "not ready"), (OSError(errno.EIO, "I/O error"), "I/O error")]
)
def test_a_read_that_fails_is_not_called_damage(path, then, message, seekable):
    params, opt = fresh()
    with refused(OSError, message, params, opt):
        opt.load(Trickle(path.read_bytes(), limit=500, then=then, seekable=seekable))


def test_a_write_method_need_not_return_a_count():
    pieces = []
    fresh(steps=2)[1].save(SimpleNamespace(write=pieces.append))
    assert loaded(io.BytesIO(b"".join(pieces))) == SAVED


def test_the_first_of_two_checkpoints_in_a_file_is_not_taken_for_the_second():
    file = io.BytesIO()
    for steps in (1, 2):
        fresh(steps=steps)[1].save(file)
    file.seek(0)
    assert_refused(file, "holds more than one checkpoint")


@pytest.mark.parametrize("file", [io.StringIO(), 1, None])
@pytest.mark.parametrize("action", ["save", "load"])
def test_what_is_neither_a_path_nor_a_binary_file_is_refused(action, file):
    with refused(TypeError, "expected a path, or a file opened in binary mode"):
        getattr(fresh()[1], action)(file)


LARGE_LAYOUTS = {
    "C": lambda: np.zeros((1000, 2000), np.float32),
    "Fortran": lambda: np.zeros((1000, 2000), np.float32, order="F"),
    "strided": lambda: np.zeros((1000, 4000), np.float32)[::-1, ::2],
}


@pytest.mark.parametrize("layouts", [("C", "Fortran"), ("Fortran", "strided"), ("strided", "C")])
def test_save_and_load_take_little_memory_in_any_layout(tmp_path, layouts):
    p, q = (LARGE_LAYOUTS[layout]() for layout in layouts)
    saver, loader = fo.Momentum(p), fo.Momentum(q)
    saver.step(np.arange(p.size).reshape(p.shape))
    with traced_memory() as memory:
        saver.save(tmp_path / "run")
        loader.load(tmp_path / "run")
    assert memory.peak < p.nbytes / 4
    assert bits([q, loader]) == bits([p, saver])


def test_damage_at_the_end_of_a_large_file_changes_nothing(path):
    shape = (2, 100_000)  # A row is longer than what is read at a time.
    fresh("ab", steps=1, shape=shape)[1].save(path)
    params, opt = fresh("ab", shape=shape)
    opt.load(path)
    assert bits([params, opt]) == bits(fresh("ab", steps=1, shape=shape))
    with path.open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(b"damage")
    assert_refused(path, "Bad CRC-32", names="ab", shape=shape)


def test_a_path_that_cannot_be_used_is_named(tmp_path):
    _, opt = fresh()
    os.mkfifo(tmp_path / "pipe")
    for action in (opt.save, opt.load):
        with refused(FileNotFoundError, str(tmp_path / "missing" / "run")):
            action(tmp_path / "missing" / "run")
    for special in (tmp_path, tmp_path / "pipe"):
        with refused(OSError, "it is not a regular file"):
            opt.save(special)
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file_and_no_other(path, monkeypatch, error):
    def fail(descriptor):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        fresh()[1].save(path)
    assert os.listdir(path.parent) == ["run"]
    assert loaded(path) == SAVED


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_process_killed_during_save_leaves_the_earlier_file(path, size):
    code = """
        import resource, signal, sys, numpy as np, fastoptim as fo
        opt = fo.Adam(np.ones(10_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The kernel kills us in mid-write.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
        opt.save(sys.argv[1])
    """
    run_python(code, path, size, status=-signal.SIGXFSZ)
    assert [draft.stat().st_size for draft in path.parent.glob(".fastoptim-*.tmp")] == [size]
    assert loaded(path) == SAVED


def test_a_file_truncated_anywhere_is_refused(path):
    params, opt = fresh()
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with refused(ValueError, "the file is truncated or damaged", params, opt):
            opt.load(path)


def test_a_flipped_bit_is_refused_or_harmless(path):
    whole, untouched, refusals = path.read_bytes(), bits(fresh()), 0
    with path.open("r+b", buffering=0) as file:
        for i, byte in enumerate(whole):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << i % 8]), i)
            params, opt = fresh()
            try:
                opt.load(path)
                expected = SAVED  # A zip file has fields, such as dates, that nothing reads.
            except ValueError:
                expected, refusals = untouched, refusals + 1
            assert bits([params, opt]) == expected, i
            os.pwrite(file.fileno(), bytes([byte]), i)
    assert refusals > len(whole) / 2


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def rewrite(path, members=(), compression=zipfile.ZIP_STORED, **fields):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(np.load(io.BytesIO(contents["manifest.npy"])).tobytes()) | fields
    contents["manifest.npy"] = npy(np.frombuffer(json.dumps(manifest).encode(), np.uint8))
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in (contents | dict(members)).items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"epoch,loss\n"),
        lambda file: pickle.dump({"W": 1}, file),
        lambda file: np.save(file, np.ones(3)),
        lambda file: np.savez(file, W=np.ones(3)),
        lambda file: np.savez(file, manifest=np.array([{}])),
        lambda file: np.savez(file, manifest=np.frombuffer(b'{"format": "other"}', np.uint8)),
        lambda file: np.savez(file, manifest=np.frombuffer(b"[]", np.uint8)),
    ],
)
def test_a_foreign_file_is_refused(path, write):
    with path.open("wb") as file:
        write(file)
    assert_refused(path, f"cannot load {str(path)!r}: it is not a fastoptim checkpoint")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 4, "state": "new"}, "it has format version 4, and needs a newer fastoptim"),
        ({"version": "1"}, "it has an unknown format version, '1'"),
        ({"lr": -1}, "lr must be finite"),
        ({"step_count": None}, "step_count must be an integer"),
        ({"groups": [None]}, "its record of the hyperparameters is damaged"),
        ({"state": {"W": {}}}, "it lacks the weights of parameter 'W'"),
        ({"state": {"W": {"weights": "0.weights", "count": 2, "v": [1]}}}, "truncated or damaged"),
    ],
)
def test_a_manifest_that_is_newer_or_wrong_is_refused(path, fields, message):
    rewrite(path, **fields)
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cls": fo.Adam}, "it was saved by Momentum but this optimizer is Adam"),
        ({"names": ["V"]}, "lacks parameter 'V', has an unexpected parameter 'W'"),
        ({"shape": (3, 2)}, "parameter 'W' has shape (2, 3) but the optimizer's has shape (3, 2)"),
        ({"dtype": np.float64}, "has dtype float32 but the optimizer's has float64"),
    ],
)
def test_a_file_of_another_run_is_refused(path, options, message):
    assert_refused(path, message, **options)


@pytest.mark.parametrize(
    ("member", "dtype", "message"),
    [
        ("0.weights", "<f4", "has shape (1073741824,)"),
        ("0.v", "<f4", "has shape (1073741824,)"),
        ("manifest", "|u1", "its manifest is too large"),
    ],
)
def test_a_huge_declared_array_is_refused_before_it_is_allocated(path, member, dtype, message):
    header = io.BytesIO()
    declared = {"descr": dtype, "fortran_order": False, "shape": (2**30,)}
    np.lib.format.write_array_header_1_0(header, declared)
    rewrite(path, {f"{member}.npy": header.getvalue()})
    with traced_memory() as memory:
        assert_refused(path, message)
    assert memory.peak < 2**24


def test_a_pickled_array_is_not_opened(path):
    rewrite(path, {"0.v.npy": npy(np.full((2, 3), None))})
    assert_refused(path, "has dtype object")


def test_a_file_that_was_compressed_or_has_another_byte_order_opens(path):
    weights = np.asfortranarray(fresh(steps=2)[0]["W"], np.dtype(np.float32).newbyteorder())
    rewrite(path, {"0.weights.npy": npy(weights)}, zipfile.ZIP_DEFLATED)
    assert loaded(path) == SAVED


def test_load_into_a_read_only_parameter_changes_nothing(tmp_path):
    fresh("ab", steps=2)[1].save(tmp_path / "run")
    params, opt = fresh("ab")
    params["b"].flags.writeable = False
    with refused(ValueError, "parameter 'b' is read-only", params, opt):
        opt.load(tmp_path / "run")


def test_a_file_that_is_overwritten_during_a_load_is_an_error(path, monkeypatch):
    copy_to = Stored.copy_to
    monkeypatch.setattr(Stored, "copy_to", lambda *a: (os.utime(path, (1, 1)), copy_to(*a)))
    (opt := fo.SGD(np.ones(1))).save(path)
    with pytest.raises(OSError, match="overwritten during the load"):
        opt.load(path)
