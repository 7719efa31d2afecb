"""A `Table` is a parameter like any array: each scenario also runs on an array, with dense
gradients, and must see the same."""

import copy
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from interrupting import interrupts
from observing import is_behind, saved, traced_memory

import fastoptim as fo

SHAPE = HEIGHT, WIDTH = 3000, 16


class Run:
    def __init__(self, is_table, dtype=np.float64, kind=fo.AdamW, **options):
        self.is_table, self.rng = is_table, np.random.default_rng(0)
        start = self.rng.normal(size=SHAPE).astype(dtype)
        self.params = {"table": self.wrap(start), "b": np.zeros(3)}
        self.opt = kind(self.params, lr=0.01, weight_decay=0.1, **options)

    def wrap(self, values):
        return (fo.Table if self.is_table else np.array)(values)

    @property
    def table(self):
        return self.params["table"]

    def gradient(self):
        ids = self.rng.integers(40, size=(2, 3))
        rows = fo.Rows(ids, np.sin(self.table[ids]))
        if not isinstance(self.table, fo.Table):
            rows = np.zeros_like(self.table) + rows
        return {"table": rows, "b": np.ones(3)}

    def train(self, steps=3, opt=None):
        for _ in range(steps):
            (opt or self.opt).step(self.gradient())


def assert_close(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    elif isinstance(theirs, np.ndarray | np.generic | float):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)
    else:
        assert ours == theirs


def check(scenario, waits=True, **options):
    results = []
    for is_table in True, False:
        run = Run(is_table, **options)
        run.train()
        seen = scenario(run)
        run.train()
        assert not is_table or is_behind(run.table) == waits
        results.append([seen, np.array(run.table), run.opt.state_dict()])
    assert_close(*results)


MASK = np.arange(HEIGHT) % 3 == 0
KEYS = [
    *(7, -1, np.uint8(5), [], [3, -3, 3], np.array([[1, 2], [2, 9]], np.int32), range(4)),
    *(slice(None), slice(30, 2, -3), MASK, np.outer(MASK, [True] * WIDTH), ..., (), None, True),
    *((4, 5), ([1, 2], [3, 4]), (MASK, 2), (slice(9), None, 2), (..., 3), (None, 6), ([8],)),
]


@pytest.mark.parametrize("key", KEYS, ids=lambda key: repr(key)[:20])
def test_any_index_reads_a_current_copy_and_writes(key):
    def scenario(run):
        seen = run.table[key]
        seen = seen if run.is_table else seen.copy()
        run.train()
        run.table[key] = 0.25
        run.train()
        run.table[key] = run.table[key] * 2
        return seen

    check(scenario)


@pytest.mark.parametrize(
    "view", [lambda t: t[0], lambda t: t[1:, 0], lambda t: next(iter(t)), np.asarray]
)
def test_a_write_that_would_be_lost_is_refused(view):
    table = fo.Table(np.ones((4, 2)))
    with pytest.raises(ValueError, match="read-only"):
        view(table)[...] = 0
    table[[0]] += 1
    np.array(table)[...] = 0
    assert table[:, 0].tolist() == [2, 1, 1, 1]


def edit(run):
    table = same = run.table
    table *= 0.5
    table -= table / 4
    np.add.at(table, [1, 1], 1.0)
    assert table is same


def save_and_go_back(run):
    file = saved(run.opt)
    run.train()
    run.opt.load(file)


def load_an_earlier_state(run):
    state = run.opt.state_dict()
    run.train()
    run.opt.load_state_dict(state)
    return state


def go_on_with_a_copy(run, copier=copy.deepcopy):
    run.params, run.opt = copier((run.params, run.opt))


def replace(run):
    old, run.params["table"] = run.table, run.wrap(np.ones(run.table.shape))
    run.train()
    return np.array(old)


def replace_with_an_array(run):
    table, run.params["table"] = run.table, np.ones(run.table.shape)
    run.train()
    run.params["table"] = table


def grow(run):
    run.opt.params = run.params = run.params | {
        "table": run.wrap(np.vstack([run.table, [[1] * 16]]))
    }


def reorder(run):
    index = np.arange(len(run.table))[::-1]
    run.params = run.params | {"table": run.wrap(np.ones(run.table.shape))}
    run.opt.assign(run.params, rows={"table": index})


def freeze(run):
    run.opt.groups = [fo.Group(lambda name, array: array.ndim == 2, frozen=True)]
    run.train()
    run.opt.groups = [fo.Group("table", lr_scale=0.5)]


def accumulate(run):
    for _ in range(2):
        run.opt.accumulate(run.gradient())
    run.opt.step(None)


def take_turns(run):
    other = fo.SGD(run.params, lr=0.1, momentum=0.5)
    for opt in other, run.opt, other:
        run.train(2, opt)


def average_beside_another_optimizer(run):
    other = fo.SGD(run.params, lr=0.1, ema=0.5)
    run.train(1, other)
    run.train()
    other.step({"table": None, "b": np.ones(3)})
    run.train()
    with other.averaged():
        seen = np.array(run.table)
        run.train()
    return seen


def fail(run):
    with pytest.raises(FloatingPointError):
        run.opt.step(run.gradient() | {"b": np.full(3, np.nan)})
    with pytest.raises(IndexError):
        run.opt.step({"table": fo.Rows([1, 9999], np.ones((2, WIDTH))), "b": None})


def skip(run):
    run.opt.nonfinite = "skip"
    run.opt.step(run.gradient() | {"b": np.full(3, np.inf)})
    run.opt.nonfinite = "raise"


def read_inside_a_step(run):
    seen = []
    run.opt.clip_norm, run.opt.all_reduce = 1.0, lambda _: seen.append(np.array(run.table))
    run.train(2)
    run.opt.clip_norm = run.opt.all_reduce = None
    return seen


def tie_an_output_layer(run):
    product = fo.Outer(np.ones((2, len(run.table))), run.table[[1, 2]])
    run.opt.step({"table": run.gradient()["table"] + product, "b": None})


EVENTS = {
    "product": lambda run: (run.table @ np.ones(WIDTH), np.ones(len(run.table)) @ run.table),
    "functions": lambda run: (np.linalg.norm(run.table), np.array(next(iter(run.table)))),
    "table copies": lambda run: np.array(copy.copy(run.table)),
    "pickle": lambda run: go_on_with_a_copy(run, lambda x: pickle.loads(pickle.dumps(x))),
    "idle": lambda run: run.opt.step({"table": None, "b": np.ones(3)}),
    "dense": lambda run: run.opt.step({"table": np.array(run.table), "b": None}),
    "report": lambda run: run.opt.step(run.gradient(), report=True),
    "settings": lambda run: (setattr(run.opt, "betas", (0.5, 0.9)), setattr(run.opt, "lr", 0.02)),
    **{
        event.__name__: event
        for event in (
            *(edit, save_and_go_back, load_an_earlier_state, go_on_with_a_copy, replace, grow),
            *(replace_with_an_array, reorder, freeze, accumulate, take_turns, fail, skip),
            *(average_beside_another_optimizer, read_inside_a_step, tie_an_output_layer),
        )
    },
}


@pytest.mark.parametrize("event", EVENTS)
def test_events(event):
    check(EVENTS[event])


@pytest.mark.parametrize("seed", range(5))
def test_random_programs(seed):
    def scenario(run):
        rng, seen = random.Random(seed), []
        for _ in range(30):
            seen.append(rng.choice([*EVENTS.values()])(run))
            run.train(rng.randrange(3))
        return seen

    check(scenario)


@pytest.mark.parametrize(
    "options",
    [{"ema": 0.9}, {"kind": fo.ScheduleFreeAdamW}],
    ids=["ema", "schedule-free"],
)
def test_averages(options):
    def scenario(run):
        with run.opt.averaged():
            seen = run.table[:50].copy()
            run.params["table"] = run.wrap(run.table)
        return seen

    check(scenario, waits=False, **options)


def test_complex_numbers():
    check(lambda run: run.table.__setitem__(slice(40), 1j), dtype=np.complex128)


def test_a_checkpoint_is_that_of_an_array():
    table, array = Run(True), Run(False)
    for source, target in (table, array), (array, table):
        source.train()
        file = saved(source.opt)
        target.train()
        target.opt.load(file)
        assert np.array_equal(target.table, source.table)


def test_rows_catch_up_after_their_optimizer_has_gone():
    def scenario(run):
        run.opt = fo.SGD(run.params, lr=0.1, weight_decay=0.1)
        return [np.ones(SHAPE) for _ in range(4)]  # These would take the old state's memory.

    check(scenario)


def test_check_gradient():
    table, ids = fo.Table(np.ones((5, 2))), [1, 3]
    check_gradient = fo.training.check_gradient
    check_gradient(lambda: ((table[ids] ** 2).sum(), fo.Rows(ids, 2 * table[ids])), table)
    with pytest.raises(ValueError, match="not that of the loss"):
        check_gradient(lambda: ((table[ids] ** 2).sum(), fo.Rows(ids, table[ids])), table)
    assert (table == 1).all()


def test_threads_read_whole_steps_while_two_optimizers_step_two_tables():
    """Every step halves every row, so a read sees one power of two."""
    a, b = (fo.Table(np.ones(SHAPE)) for _ in range(2))
    nothing, done = [fo.Rows([5], np.zeros((1, WIDTH)))] * 2, threading.Event()

    def step(params):
        opt = fo.SGD(params, lr=0.5, weight_decay=1)
        for _ in range(400):
            opt.step(nothing)

    def read():
        rng = np.random.default_rng(0)
        while not done.is_set():
            rows = a[rng.integers(HEIGHT, size=1100)]
            assert rows.min() == rows.max()

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(step, ([a, b], [b, a])))
        finally:
            done.set()
        reader.result()
    assert (a == 2.0**-800).all()
    assert (b == 2.0**-800).all()


def test_ctrl_c_leaves_a_table_whole():
    table = fo.Table(np.ones(SHAPE))
    opt = fo.SGD(table, lr=1e-4, weight_decay=1)

    def iterate():
        opt.step(fo.Rows([3], 0 * table[[3]]))
        table[2:9] = table[2:9]

    for _ in interrupts(iterate, 20):
        with ThreadPoolExecutor(1) as pool:  # Another thread would wait for a lock left behind.
            values = pool.submit(np.asarray, table).result()
        np.testing.assert_allclose(values, (1 - 1e-4) ** opt.step_count, rtol=1e-9)


def test_a_step_inside_a_step_is_refused():
    run = Run(True, clip_norm=1.0)
    other = fo.SGD(run.params, lr=0.1)
    run.opt.all_reduce = lambda _: run.train(1, other)
    with pytest.raises(RuntimeError, match="'table' is in use"):
        run.train()


def test_a_lookup_and_its_step_make_no_array_of_the_tables_size():
    run = Run(True)
    with traced_memory() as memory:
        run.train()
    assert memory.peak < HEIGHT * WIDTH


def test_a_table_copies_its_values_in_any_layout():
    values = np.arange(6, dtype=">f4").reshape(2, 3).T
    table = fo.Table(values)
    expected, values[...] = values.tolist(), 0
    assert np.asarray(table).tolist() == expected
    assert (repr(table), len(table), table.size) == ("Table(shape=(3, 2), dtype=float32)", 3, 6)
    fo.Adam(fo.Table(np.ones((0, 4)))).step(fo.Rows([], np.ones((0, 4))))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda t: fo.Table([[1, 2]]), TypeError, "holds floats"),
        (lambda t: fo.Table(1.0), ValueError, "0-d"),
        (lambda t: fo.Table(np.ma.masked_less([1.0, 2], 2)), TypeError, "masked"),
        (lambda t: t.__array__(copy=False), ValueError, "go stale"),
        (lambda t: t[[4]], IndexError, "out of bounds"),
        (lambda t: t[[0.5]], IndexError, "integer"),
        (lambda t: fo.SGD([t, t], lr=1), ValueError, "memory"),
    ],
)
def test_refusals(action, error, message):
    with pytest.raises(error, match=message):
        action(fo.Table(np.ones((4, 2))))
