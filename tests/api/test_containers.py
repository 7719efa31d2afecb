"""How parameters are held, named and matched to their gradients."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from observing import bits, refused

import fastoptim as fo


def names(params):
    return list(fo.SGD(params).state_dict()["state"])


def test_a_name_is_the_path():
    a, b, c = np.zeros((3, 2))
    assert names(a) == [""]
    assert names([a, b]) == ["0", "1"]
    assert names({"W1": a, "layers": [{}, (), {"bias": b}], 7: (c,)}) == [
        "W1",
        "layers/2/bias",
        "7/0",
    ]


@pytest.mark.parametrize(
    ("params", "name"),
    [({"a/b": np.ones(1), "a": {"b": np.ones(1)}}, "a/b"), ({1: np.ones(1), "1": np.ones(1)}, "1")],
)
def test_names_that_collide_are_refused(params, name):
    with refused(ValueError, f"two leaves are both named {name!r}"):
        fo.SGD(params)


@pytest.mark.parametrize("held", [dict, OrderedDict, MappingProxyType])
@pytest.mark.parametrize("given", [dict, OrderedDict, MappingProxyType])
def test_dicts_match_by_key(held, given):
    params = held({"a": np.zeros(2), "b": np.zeros(2)})
    fo.SGD(params, lr=1).step(given({"b": np.full(2, 2), "a": np.full(2, 1)}))
    assert_array_equal([params["a"], params["b"]], [[-1, -1], [-2, -2]])


def test_lists_and_tuples_match():
    layer = namedtuple("Layer", "W b")(np.zeros(1), np.zeros(1))
    fo.SGD([layer], lr=1).step(([np.ones(1), np.full(1, 2)],))
    assert_array_equal(layer, [[-1], [-2]])


G = np.ones(2)
Pair = namedtuple("Pair", "w b")
Swapped = namedtuple("Swapped", "b w")


@dataclass(frozen=True, slots=True)
class Layer:
    w: object
    b: object = None


@dataclass(kw_only=True)
class SwappedLayer:
    b: object
    w: object


@pytest.mark.parametrize("held", [Pair, Layer, dict])
@pytest.mark.parametrize("given", [Pair, Swapped, Layer, SwappedLayer, dict, OrderedDict])
def test_namedtuples_dataclasses_and_dicts_match_by_field(held, given):
    w, b = np.zeros((2, 1))
    opt = fo.SGD([held(w=w, b=b)], lr=1)
    opt.step([given(b=[2], w=[1])])
    assert (w, b) == (-1, -2)
    assert list(opt.state_dict()["state"]) == ["0/w", "0/b"]


@pytest.mark.parametrize(
    ("held", "grads"),
    [(Pair, (1, 2)), (Pair, [1, 2]), (Layer, (1, 2)), (lambda *both: both, Swapped(1, 2))],
)
def test_where_one_side_has_no_fields_positions_match(held, grads):
    w, b = np.array(0.0), np.array(0.0)
    fo.SGD(held(w, b), lr=1).step(grads)
    assert (w, b) == (-1, -2)


@pytest.mark.parametrize("held", [Pair, Layer])
@pytest.mark.parametrize(
    ("grads", "kind", "message"),
    [
        (
            namedtuple("G", "w db")(G, G),
            ValueError,
            "'b' is missing, gradient 'db' is not expected",
        ),
        ({"w": G, "B": G}, ValueError, "'b' is missing, gradient 'B' is not expected"),
        ((G,), ValueError, "gradient 'b' is missing"),
        ((G, G, G), ValueError, "gradient '2' is not expected"),
        (np.ones((2, 2)), TypeError, "dict or tuple, not ndarray"),
    ],
)
def test_other_fields_are_refused_by_name(held, grads, kind, message):
    w, b = np.ones((2, 2))
    opt = fo.Adam(held(w, b))
    with refused(kind, message, w, b, opt):
        opt.step(grads)


@pytest.mark.parametrize("held", [Pair, Layer, dict])
@pytest.mark.parametrize("grads", [{"w": G}, {"w": G, "b": None}, Layer(G), Swapped(None, G)])
def test_none_among_the_parameters_is_an_absent_one(held, grads):
    w = np.zeros(2)
    opt = fo.SGD([None, held(w=w, b=None)], lr=1)
    opt.step([None, grads])
    assert_array_equal(w, -1)
    assert list(opt.state_dict()["state"]) == ["1/w"]
    with refused(ValueError, "gradient '1/b' is not expected: its place held None", w, opt):
        opt.step([None, Pair(G, G)])


def test_a_field_is_read_at_each_step():
    params = SwappedLayer(w=np.zeros(2), b=None)
    opt = fo.SGD(params, lr=1)
    params.w = np.full(2, 5.0)
    opt.step({"w": G})
    assert_array_equal(params.w, 4)
    params.b = np.zeros(2)
    with refused(ValueError, "parameter 'b' is not expected", params.w, opt):
        opt.step({"w": G})


def test_an_average_has_the_types_of_its_values_and_runs_no_constructor():
    @dataclass
    class Doubled:
        pair: Pair
        twice: float = field(init=False)

        def __post_init__(self):
            self.twice = 2 * self.pair.w

    average = fo.EMA(0.5)
    average.update(Doubled(Pair(1, Layer(4))))
    average.update({"twice": 8, "pair": Swapped(w=4, b={"w": 1})})
    assert average.value == Doubled(Pair(3, Layer(2)))
    assert type(average.value.pair) is Pair


@pytest.mark.parametrize(
    ("grads", "kind", "message"),
    [
        ({"a": G}, ValueError, "gradient 'b' is missing"),
        ({"a": G, "b": [G, G], "c": G}, ValueError, "gradient 'c' is not expected"),
        ({"a": G, "B": [G, G]}, ValueError, "'b' is missing, gradient 'B' is not expected"),
        (defaultdict(lambda: None, a=G), ValueError, "gradient 'b' is missing"),
        ({"a": G, "b": [G]}, ValueError, "gradient 'b/1' is missing"),
        ({"a": G, "b": [G, G, G]}, ValueError, "gradient 'b/2' is not expected"),
        ({"a": G, "b": np.ones((2, 2))}, TypeError, "at 'b' should be a list or tuple"),
        ({"a": {"x": G}, "b": [G, G]}, TypeError, "gradient 'a' is a dict"),
        ([G, [G, G]], TypeError, "the gradients should be a dict, not list"),
        (None, TypeError, "the gradients are None, and no micro-batch is pending"),
    ],
)
def test_another_structure_is_refused(grads, kind, message):
    params = {"a": np.ones(2), "b": [np.ones(2), np.ones(2)]}
    opt = fo.Adam(params)
    with refused(kind, message, params, opt):
        opt.step(grads)


def test_none_skips_a_parameter_and_its_count_stands_still():
    params = {"always": np.ones(2), "late": [np.ones(2)]}
    opt = fo.AdamW(params, lr=0.1)
    opt.step({"always": G, "late": [None]})
    first = params["always"].copy()
    opt.step({"always": G, "late": None})
    assert_array_equal(params["late"][0], 1)
    opt.step({"always": G, "late": [G]})
    assert_array_equal(params["late"][0], first)
    assert [entry["count"] for entry in opt.state_dict()["state"].values()] == [3, 1]
    assert opt.step_count == 3


@pytest.mark.parametrize("order", "CF")
def test_a_rebound_parameter_is_updated_and_keeps_its_state(order):
    g = np.arange(6.0).reshape(2, 3)
    params, steady = {"W": np.ones((2, 3))}, np.ones((2, 3))
    opt, control = fo.Adam(params), fo.Adam(steady)
    opt.step({"W": g})
    control.step(g)
    old, before = params["W"], steady.copy()
    params["W"] = np.array(old, order=order)
    opt.step({"W": -g})
    control.step(-g)
    assert_array_equal(params["W"], steady)
    assert_array_equal(old, before)


@pytest.mark.parametrize(
    ("other", "kind", "message"),
    [
        (np.ones(3), ValueError, "'b' has shape (3,) but the optimizer was built for shape (2,)"),
        (np.ones(2, "f"), TypeError, "has dtype float32 but the optimizer was built for float64"),
        ([1.0, 1.0], TypeError, "parameter 'b' is a list"),
        (None, TypeError, "parameter 'b' is a NoneType"),
    ],
)
def test_rebinding_to_something_else_is_refused(other, kind, message):
    params = {"a": np.ones(2), "b": np.ones(2)}
    opt = fo.Adam(params)
    params["b"] = other
    with refused(kind, message, params, opt):
        opt.step({"a": G, "b": G})


def test_a_parameter_added_later_is_not_silently_left_out():
    params = {"a": np.ones(2)}
    opt = fo.Adam(params)
    params["new"] = np.ones(2)
    with refused(ValueError, "parameter 'new' is not expected", params, opt):
        opt.step({"a": G})


def test_a_memmap_is_updated_in_its_file(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((4, 3), np.float32))
    weights = np.load(tmp_path / "w.npy", mmap_mode="r+")
    fo.SGD(weights[1:3], lr=0.5).step(np.ones((2, 3)))
    weights.flush()
    assert_array_equal(np.load(tmp_path / "w.npy")[:, 0], [1, 0.5, 0.5, 1])
    with refused(ValueError, "open the file with mode 'r+'"):
        fo.SGD(np.load(tmp_path / "w.npy", mmap_mode="r"))


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize("subclass", [Tagged, np.matrix])
def test_subclasses_behave_as_plain_arrays(subclass, tmp_path):
    g = np.arange(6.0).reshape(2, 3)
    runs = []
    for kind in (np.ndarray, subclass):
        p = np.ones((2, 3))
        opt = fo.Adam(p.view(kind), ema=0.5)
        opt.step(g.view(kind))
        opt.step(fo.Rows([1], g[:1].view(kind)))
        opt.save(tmp_path / "run")
        opt.load(tmp_path / "run")
        with opt.averaged():
            average = p.copy()
        runs.append(bits([p, average, opt]))
    assert runs[0] == runs[1]


def test_a_container_that_hands_out_copies_is_refused(tmp_path):
    np.savez(tmp_path / "w.npz", W=np.ones(2))
    with np.load(tmp_path / "w.npz") as lazy, refused(TypeError, "copy it with dict(params)"):
        fo.SGD(lazy)


class Foreign:
    def __array__(self, dtype=None, copy=None):
        return np.array(2.0)


@pytest.mark.parametrize("g", [2, 2.0, np.float16(2), np.uint8(2), np.array(2.0), Foreign()])
def test_the_gradient_of_a_0d_parameter_may_be_a_scalar(g):
    p = np.array(1.0)
    fo.SGD(p, lr=0.25).step(g)
    assert p == 0.5


@pytest.mark.parametrize(
    "g", [[1, 1], (1.0, 1.0), np.broadcast_to(True, 2), np.ma.array([1, 1]), memoryview(G)]
)
def test_a_gradient_may_be_anything_that_asarray_takes(g):
    params = {"p": np.ones(2, np.float32)}
    fo.SGD(params, lr=0.25).step({"p": g})
    assert_array_equal(params["p"], 0.75)


def test_dtypes_and_ranks_mix():
    params = [np.ones(shape, dtype) for shape in [(), (0,), (3, 0), (2,) * 6] for dtype in "fd"]
    fo.SGD(params, lr=0.25, momentum=0.5).step([np.ones(p.shape) for p in params])
    assert bits(params) == bits([np.full_like(p, 0.75) for p in params])


@pytest.mark.parametrize("params", [[], {}, {"a": []}, None, [None]])
def test_there_must_be_a_parameter(params):
    with refused(ValueError, "params holds no array"):
        fo.SGD(params)


def nested(leaf, depth):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def test_containers_nest_64_deep():
    p = np.ones(2)
    fo.SGD(nested(p, 64), lr=1).step(nested(G, 64))
    assert_array_equal(p, 0)
    for depth in (65, 5000):
        with refused(ValueError, "nested more than 64 deep"):
            fo.SGD(nested(p, depth))


def test_a_container_that_holds_itself_is_refused():
    params = {"a": [np.ones(1)]}
    params["a"].append(params)
    with refused(ValueError, "container 'a/1' contains itself"):
        fo.SGD(params)


def test_a_tree_of_exponential_size_is_refused():
    tree = []
    for _ in range(4):
        tree = [tree] * 1000
    with refused(ValueError, "more than 1,000,000 arrays and containers"):
        fo.SGD(tree)


def test_ten_thousand_parameters():
    flat = np.zeros((10_000, 2))
    fo.Momentum(list(flat), lr=1, beta=0).step([np.full(2, i) for i in range(len(flat))])
    assert_array_equal(flat[:, 1], -np.arange(len(flat)))
