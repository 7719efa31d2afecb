"""Does to a live optimizer what Python allows, in any order.

Every outcome is the reference's result, or a clear error after which nothing has changed.
"""

import copy
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from array_cases import exactly_summable
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from observing import bits, refused
from optimizer_table import FULLEST, SCALARS
from reference_optimizer import ReferenceOptimizer, ReferenceParameter

import fastoptim as fo

pytestmark = pytest.mark.filterwarnings("ignore:.*(shape|dtype|[Rr]esiz):DeprecationWarning")

SHAPES = {"layer/W": (3, 5), "layer/b": (6,), "tables/0": (7, 2), "tables/1": (3, 5)}
LAYOUTS = {
    "C": np.copy,
    "Fortran": np.asfortranarray,
    "sliced": lambda a: np.repeat(a, 2, axis=0)[::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
}
names = st.sampled_from(list(SHAPES))
layouts = st.sampled_from(list(LAYOUTS))
kinds = st.sampled_from(["dense", "none", "rows", "nan"])


def nested(leaves):
    return {
        "layer": {"W": leaves["layer/W"], "b": leaves["layer/b"]},
        "tables": [leaves["tables/0"], leaves["tables/1"]],
    }


def place(tree, name):
    """The container that holds a leaf, and its key there."""
    outer, inner = name.split("/")
    return tree[outer], int(inner) if inner.isdigit() else inner


def put(tree, name, value):
    container, key = place(tree, name)
    container[key] = value


def self_containing():
    loop = []
    loop.append(loop)
    return loop


def very_deep():
    tree = [1.0]
    for _ in range(5_000):
        tree = [tree]
    return tree


# Each spoils a tree, given one of its leaves and that leaf's name.
TREE_FAULTS = {
    "removed": lambda tree, name, a: place(tree, name)[0].pop(place(tree, name)[1]),
    "extra key": lambda tree, name, a: tree.update(extra=a.copy()),
    "extra item": lambda tree, name, a: tree["tables"].append(a.copy()),
    "emptied": lambda tree, name, a: tree.clear(),
    "list for dict": lambda tree, name, a: tree.update(layer=list(tree["layer"].values())),
    "own root": lambda tree, name, a: put(tree, name, tree),
    "self-containing": lambda tree, name, a: put(tree, name, self_containing()),
    "very deep": lambda tree, name, a: put(tree, name, very_deep()),
    "other shape": lambda tree, name, a: put(tree, name, a[1:].copy()),
    "complex": lambda tree, name, a: put(tree, name, a.astype(complex)),
    "text": lambda tree, name, a: put(tree, name, "weights"),
}
IN_PLACE_FAULTS = ["resized", "reshaped", "retyped", "read-only", "unaligned"]


def spoil_in_place(a, fault):
    """Returns the function that mends the array."""
    shape, dtype = a.shape, a.dtype
    if fault == "resized":
        a.resize(100_000, refcheck=False)  # large enough to move
        return lambda: a.resize(shape, refcheck=False)
    if fault == "reshaped":
        a.shape = (1, *shape)
        return lambda: setattr(a, "shape", shape)
    if fault == "retyped":
        a.dtype = f"i{a.itemsize}"
        return lambda: setattr(a, "dtype", dtype)
    flag = "write" if fault == "read-only" else "align"
    a.setflags(**{flag: False})
    return lambda: a.setflags(**{flag: True})


def healthy(method):
    return precondition(lambda self: not self.mend)(method)


class LiveOptimizer(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run.npz")
        self.rng = np.random.default_rng(0)
        self.mend = None  # while the parameters are spoiled, the function that mends them

    def teardown(self):
        self.folder.cleanup()

    @initialize(
        variant=st.sampled_from(FULLEST),
        ema=st.sampled_from([None, 0.9]),
        clip_norm=st.sampled_from([None, 2.0]),
        nonfinite=st.sampled_from(["raise", "skip"]),
    )
    def build(self, variant, ema, clip_norm, nonfinite):
        self.variant, self.ema, self.shapes = variant, ema, dict(SHAPES)
        self.leaves = self.random_leaves()
        self.leaves["layer/b"] = self.leaves["layer/b"].astype(np.float32)
        self.params = nested(self.leaves)
        shared = {"clip_norm": clip_norm, "nonfinite": nonfinite}
        self.opt = variant.build(self.params, lr=0.01, ema=ema, **shared)
        expected = {
            k: ReferenceParameter(variant, p, 0.01, ema=ema) for k, p in self.leaves.items()
        }
        self.model = ReferenceOptimizer(expected, **shared)
        self.save()

    def random_leaves(self):
        return {name: self.rng.standard_normal(shape) for name, shape in self.shapes.items()}

    def refuses(self, kinds=(TypeError, ValueError), message="nothing was"):
        return refused(kinds, message, self.opt, self.leaves)

    def refill(self):
        """Puts the leaves back in the container that the optimizer holds."""
        self.params.clear()
        self.params.update(nested(self.leaves))

    def owned(self, name):
        """Only an array that owns its memory can be resized."""
        if not (self.leaves[name].flags.owndata and self.leaves[name].flags.c_contiguous):
            self.leaves[name] = self.leaves[name].copy(order="C")
            self.refill()
        return self.leaves[name]

    @invariant()
    def agrees_with_the_reference(self):
        if not self.mend:
            self.model.assert_matches(self.opt, self.leaves)

    @healthy
    @rule(name=names, layout=layouts, kind=kinds)
    def accumulate(self, name, layout, kind):
        grads = self.gradients(name, layout, kind)
        self.opt.accumulate(nested(grads))
        self.model.accumulate(grads)

    @healthy
    @rule(frozen=st.sets(names, max_size=2), bounded=st.sets(names, max_size=2))
    def freeze_and_bound(self, frozen, bounded):
        groups = [fo.Group(name, frozen=True) for name in sorted(frozen)]
        self.opt.groups = groups + [fo.Group(name, bounds=(-1, 0.5)) for name in sorted(bounded)]
        for name, parameter in self.model.parameters.items():
            parameter.frozen = name in frozen
            parameter.bounds = (-1, 0.5) if name in bounded else None
        self.save()

    @healthy
    @rule(name=names, layout=layouts)
    def grow(self, name, layout):
        old = self.leaves[name]
        rows = self.rng.standard_normal((2, *old.shape[1:])).astype(old.dtype)
        self.leaves[name] = LAYOUTS[layout](np.concatenate([old, rows]))
        self.shapes[name] = self.leaves[name].shape
        self.opt.params = self.params = nested(self.leaves)
        self.model.parameters[name].grow(rows)
        self.save()

    @healthy
    @rule(name=st.sampled_from(["layer/W", "layer/b"]))
    def drop_and_add_again(self, name):
        self.opt.params = nested(self.leaves | {name: None})
        self.opt.params = self.params
        old = self.model.parameters[name]
        new = ReferenceParameter(self.variant, self.leaves[name], old.lr, ema=self.ema)
        new.frozen, new.bounds = old.frozen, old.bounds
        self.model.parameters[name] = new

    @healthy
    @rule(name=names, fault=st.sampled_from(["own root", "other shape", "complex", "text"]))
    def assign_bad_params(self, name, fault):
        params = nested(self.leaves)
        TREE_FAULTS[fault](params, name, self.leaves[name])
        with self.refuses(message=name):
            self.opt.params = params

    def gradients(self, name, layout, kind):
        grads = {k: LAYOUTS[layout](exactly_summable(g)) for k, g in self.random_leaves().items()}
        if kind == "none":
            grads[name] = None
        elif kind == "rows":
            rows = fo.Rows(np.array([2, 0, 2]), grads[name][:3])
            grads[name] = self.variant.gradient(rows, self.shapes[name])
        elif kind == "nan":
            grads[name][1] = np.nan
        return grads

    @healthy
    @rule(name=names, layout=layouts, kind=kinds)
    def step(self, name, layout, kind):
        grads = self.gradients(name, layout, kind)
        if self.model.step(grads):
            with pytest.raises(FloatingPointError, match=r"layer|tables"):
                self.opt.step(nested(grads))
        else:
            self.opt.step(nested(grads))

    @healthy
    @rule(name=names, layout=layouts)
    def rebind_to_new_values(self, name, layout):
        # The average of a row without a gradient catches up from the weights as they are then.
        self.step(name, layout, "dense")
        if self.model.parameters[name].frozen:
            return
        self.step(name, layout, "dense")  # The first may have been dropped for a micro-batch.
        old, before = self.leaves[name], bits(self.leaves[name])
        self.leaves[name] = LAYOUTS[layout](old / 2)
        self.model.parameters[name].edit(self.model.parameters[name].p / 2)
        self.refill()
        self.step(name, layout, "dense")
        assert bits(old) == before

    @healthy
    @rule()
    def change_the_containers_harmlessly(self):
        self.params["layer"] = dict(reversed(self.params.pop("layer").items()))
        self.params["tables"] = tuple(self.params["tables"])

    @healthy
    @rule(name=names, fault=st.sampled_from(list(TREE_FAULTS)))
    def spoil_the_containers(self, name, fault):
        self.refill()
        TREE_FAULTS[fault](self.params, name, self.leaves[name])
        self.mend = self.refill

    @healthy
    @rule()
    def tie_two_parameters(self):
        self.refill()
        put(self.params, "tables/1", self.leaves["layer/W"][::-1])
        self.mend = self.refill

    @healthy
    @rule(name=names, fault=st.sampled_from(IN_PLACE_FAULTS))
    def spoil_an_array(self, name, fault):
        self.mend = spoil_in_place(self.owned(name), fault)

    @precondition(lambda self: self.mend)
    @rule(action=st.sampled_from(["step", "save", "load", "pickle"]))
    def use_while_spoiled_then_mend(self, action):
        file = self.path.read_bytes()
        with self.refuses():
            if action == "step":
                self.opt.step(nested(self.random_leaves()))
            elif action == "pickle":
                pickle.dumps(self.opt)
            else:
                getattr(self.opt, action)(self.path)
        assert self.path.read_bytes() == file
        self.mend = self.mend()

    @healthy
    @precondition(lambda self: not any(p.frozen for p in self.model.parameters.values()))
    @rule(
        name=names,
        fault=st.sampled_from([*TREE_FAULTS, "the parameter", "bad row"]),
        action=st.sampled_from(["step", "accumulate"]),
    )
    def give_bad_gradients(self, name, fault, action):
        leaves = self.random_leaves()
        grads = nested(leaves)
        if fault == "the parameter":
            put(grads, name, self.leaves[name])
        elif fault == "bad row":
            put(grads, name, fo.Rows([0, 700], leaves[name][:2]))
        else:
            TREE_FAULTS[fault](grads, name, leaves[name])
        with self.refuses((TypeError, ValueError, IndexError)):
            getattr(self.opt, action)(grads)

    @healthy
    @precondition(lambda self: not self.model.parameters["tables/1"].frozen)
    @rule(name=names, fault=st.sampled_from(IN_PLACE_FAULTS))
    def spoil_an_array_during_the_step(self, name, fault):
        """Converting the last gradient runs this code, when the step has already begun."""
        array, menders, shape = self.owned(name), [], self.shapes["tables/1"]

        class Meddling:
            def __array__(self, dtype=None, copy=None):
                menders.append(spoil_in_place(array, fault))
                return np.ones(shape)

        with self.refuses(message=name):
            try:
                self.opt.step(nested(self.random_leaves() | {"tables/1": Meddling()}))
            finally:
                menders.pop()()

    @healthy
    @rule(tree=st.sampled_from([self_containing, very_deep]))
    def build_another_on_a_bad_tree(self, tree):
        with self.refuses(ValueError, "container"):
            fo.Adam([self.params, tree()])

    @healthy
    @rule(lr=st.sampled_from([0.0, 0.003, 0.02]))
    def set_the_rate(self, lr):
        self.opt.lr = lr
        for parameter in self.model.parameters.values():
            parameter.lr = lr

    @healthy
    @rule(clone=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def go_on_with_a_copy(self, clone):
        self.params, self.leaves, self.opt = clone((self.params, self.leaves, self.opt))
        self.opt.params = self.params  # Some layouts are parts of larger arrays.

    @healthy
    @rule()
    def save(self):
        self.opt.save(self.path)
        self.saved_model = copy.deepcopy(self.model)

    @healthy
    @rule()
    def load(self):
        self.opt.load(self.path)
        self.model = copy.deepcopy(self.saved_model)

    @healthy
    @rule(damage=st.sampled_from(["cut", "flip", "zero", "insert"]), seed=st.integers(0, 10**6))
    def load_a_damaged_file(self, damage, seed):
        data = bytearray(self.path.read_bytes())
        at = np.random.default_rng(seed).integers(len(data))
        if damage == "cut":
            del data[at:]
        elif damage == "flip":
            data[at] ^= 1 << seed % 8
        else:
            data[at : at + 40 * (damage == "zero")] = bytes(40)
        damaged = self.path.with_name("damaged.npz")
        damaged.write_bytes(data)
        before, message = bits([self.opt, self.leaves]), None
        try:
            self.opt.load(damaged)
        except ValueError as error:
            message = str(error)
        if message is None:  # Some bytes of a zip file, such as its dates, carry nothing.
            self.model = copy.deepcopy(self.saved_model)
        else:
            assert "damaged.npz" in message
            assert bits([self.opt, self.leaves]) == before

    @healthy
    @rule(data=st.data(), junk=st.sampled_from(["text", -1, np.ones((11, 11, 1)), {}, [[1], 2]]))
    def load_a_damaged_state_dict(self, data, junk):
        snapshot = self.opt.state_dict()
        for entry in snapshot["state"].values():
            entry["count"] += 1  # shows if the sound part is loaded
        entry = snapshot["state"][data.draw(names)]
        entry[data.draw(st.sampled_from(sorted(entry.keys() - set(SCALARS))))] = junk
        with self.refuses(ValueError):
            self.opt.load_state_dict(snapshot)


TestLiveOptimizer = LiveOptimizer.TestCase
TestLiveOptimizer.settings = settings(
    max_examples=1_000 if os.environ.get("FASTOPTIM_STRESS") == "long" else 40,
    stateful_step_count=40,
)
