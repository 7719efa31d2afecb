"""A hyperparameter is checked the same way wherever it comes in."""

import inspect
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from observing import bits, refused
from optimizer_table import OPTIONS, each_class

import fastoptim as fo

NAN, INF = math.nan, math.inf
OUT_OF_RANGE = {
    "lr": [-1e-3, NAN, INF, 10**400],
    "eps": [0, -1e-8, NAN, INF],
    "weight_decay": [-0.1, NAN, INF],
    "clip_norm": [0, -1, NAN],
    "clip_value": [0, -1, NAN],
    "ema": [1, -0.1, NAN],
    "betas": [(1, 0.9), (0.9, 1), (-0.1, 0.9), (0.9, NAN), (0.9,), 0.9, None],
    "beta": [1, -0.1, NAN],
    "alpha": [1, -0.1, NAN],
    "rho": [1.1, -0.1, NAN],
    "momentum": [1.1, -0.1, NAN],
    "dampening": [1.1, -0.1, NAN],
    "lr_decay": [-1, NAN],
    "momentum_decay": [-1, NAN],
    "initial_accumulator_value": [-1, NAN],
    "eps_mode": ["Inside", 0, None],
    "nonfinite": ["ignore", None],
    "state_dtype": ["float16", np.uint8],
    "seed": [-1, 2**64],
    "bounds": [(1, 0), (NAN, 1), (INF, None), (None, -INF), (0,), 0],
    "beta2_decay": [0.1, -INF, NAN],
    "d": [0.9, INF, NAN],
    "ns_coefficients": [(1, 2), (1, 2, NAN), 3],
    "ns_steps": [-1, 100],
    "adjust_lr_fn": ["rms", 0],
    "matrix_axes": [(0, 0), (0, 1, 2), 1],
    "warmup_steps": [-1, NAN],
    "r": [-1, NAN],
    "weight_lr_power": [-1, NAN],
}
OUT_OF_RANGE |= {f"adamw_{name}": OUT_OF_RANGE[name] for name in ("betas", "eps")}
OUT_OF_RANGE_FOR = {
    fo.FTRL: {name: [-0.1, NAN, INF] for name in ("beta", "l1", "l2")},
    fo.Adafactor: {"eps": [1e-8, (-1, 1), (None, -1), (NAN, 1)]},
    fo.ScheduleFreeAdamW: {"betas": [*OUT_OF_RANGE["betas"], (0, 0.9)], "ema": [0.9]},
}
WHOLE_STEP = ("clip_norm", "nonfinite", "seed")
SHARED = (*WHOLE_STEP, "clip_value", "bounds", "ema", "state_dtype", "maximize")


def keywords(cls):
    return [k for k in inspect.signature(cls).parameters if k not in ("params", "shared")]


def assert_refused_everywhere(cls, name, value, kind):
    p = np.ones(2)
    with pytest.raises(kind, match=name):
        cls(p, **{name: value})
    with pytest.raises(kind, match=name):
        cls(p, groups=[fo.Group("*", **{name: value})])
    opt = cls(p)
    before = repr(opt)
    with refused(kind, name, opt):
        setattr(opt, name, value)
    assert repr(opt) == before


@pytest.mark.parametrize("cls", OPTIONS)
def test_values_out_of_range_are_refused(cls):
    for name in [*keywords(cls), *SHARED]:
        if isinstance(getattr(cls(np.ones(1)), name), bool):
            for value in ["False", None, 2, 0.5]:
                assert_refused_everywhere(cls, name, value, TypeError)
        else:
            for value in (OUT_OF_RANGE | OUT_OF_RANGE_FOR.get(cls, {}))[name]:
                assert_refused_everywhere(cls, name, value, ValueError)


@pytest.mark.parametrize("name", ["lr", "eps", "weight_decay", "clip_value"])
@pytest.mark.parametrize(
    "value",
    ["1e-3", True, np.True_, 1j, np.complex64(1), np.array(1j), [0.1], np.ones(1)],
    ids=repr,
)
def test_what_is_not_a_real_number_is_refused(name, value):
    assert_refused_everywhere(fo.Adam, name, value, TypeError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nesterov": True}, "nesterov needs a positive momentum"),
        ({"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "and no dampening"),
        ({"lr_in_velocity": True, "dampening": 0.1}, "cannot be combined with lr_in_velocity"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with refused(ValueError, message):
        fo.SGD(np.ones(1), **options)


def trained(opt, p):
    for k in range(3):
        opt.step(np.arange(4.0) - k)
    return bits(p)


@pytest.mark.parametrize("wrap", [np.float16, np.float32, np.float64, np.longdouble, np.array])
def test_numpy_scalars_are_fine(wrap):
    def run(number, flag, integer):
        p = np.ones(4, np.float32)
        values = dict.fromkeys(["lr", "eps", "weight_decay", "clip_norm", "ema"], number(0.25))
        opt = fo.Adam(
            p, betas=(number(0.5), number(0.75)), amsgrad=flag(True), seed=integer(3), **values
        )
        assert type(opt.lr) is float
        return trained(opt, p)

    assert run(wrap, np.bool_, np.uint8) == run(float, bool, int)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", 0.5),
        ("betas", (0.5, 0.6)),
        ("eps", 0.1),
        ("weight_decay", 0.3),
        ("maximize", True),
        ("clip_value", 0.5),
        ("clip_norm", 0.5),
        ("eps_mode", "inside"),
    ],
)
def test_an_assigned_value_is_used(name, value):
    a, b, default = np.ones((3, 4))
    opt = fo.Adam(a)
    setattr(opt, name, value)
    assert getattr(opt, name) == value
    assert trained(opt, a) == trained(fo.Adam(b, **{name: value}), b)
    assert bits(a) != trained(fo.Adam(default), default)


_SCHEDULED = {"betas": (0.6, 0.7), "beta": 0.6, "momentum": 0.6, "alpha": 0.6}
_SCHEDULED |= {"weight_decay": 0.3, "ema": 0.6}


@each_class
def test_what_schedulers_assign_is_used_except_where_a_group_overrides_it(variant):
    """Assigning one of these takes a fast path, which does not rebuild the other settings."""
    cls = variant.cls

    def run(name, first, assigned):
        params = {"own": np.ones((2, 3)), "matrix": np.ones((2, 3)), "bias": np.ones(3)}
        opt = cls(params, lr=0.1, groups=[fo.Group("own", **{name: half})], **{name: first})
        if assigned:
            setattr(opt, name, assigned)
        for k in range(3):
            opt.step({key: np.cos(k + p.cumsum()).reshape(p.shape) for key, p in params.items()})
        return bits(params), bits(opt.state_dict())

    takes = {*inspect.signature(cls).parameters, *["ema"] * (cls is not fo.ScheduleFreeAdamW)}
    for name in takes & _SCHEDULED.keys():
        value = _SCHEDULED[name]
        half = np.divide(value, 2).tolist()
        assert run(name, half, value) == run(name, value, None) != run(name, half, None)


@pytest.mark.parametrize(
    ("value", "message"), [(0, "would change the state"), (2, "momentum must be between")]
)
def test_a_scheduler_cannot_leave_the_range_or_drop_the_state(value, message):
    opt = fo.SGD(np.ones(1), momentum=0.9)
    with refused(ValueError, message, opt):
        opt.momentum = value
    assert opt.momentum == 0.9


@pytest.mark.parametrize(
    ("name", "value"), [("amsgrad", True), ("ema", 0.9), ("state_dtype", "bfloat16")]
)
def test_an_assignment_that_needs_other_state_is_refused(name, value):
    opt = fo.Adam(np.ones(1))
    with refused(ValueError, "would change the state that is kept", opt):
        setattr(opt, name, value)
    assert not getattr(opt, name)


def test_changing_the_callers_list_changes_nothing():
    betas = [0.5, 0.6]
    opt = fo.Adam(np.ones(1), betas=betas)
    betas[0] = 0.9
    assert opt.betas == (0.5, 0.6)


def test_a_misspelt_name_is_refused():
    for wrong, right in [("learning_rate", "lr"), ("beta1", "betas"), ("epsilon", "eps")]:
        with refused(TypeError, f"keyword {wrong!r}; did you mean {right!r}"):
            fo.Adam(np.ones(1), **{wrong: 0.1})
    opt = fo.Adam(np.ones(1))
    with refused(AttributeError, "Adam has no hyperparameter 'colour'; it has lr, betas"):
        opt.colour = 0.1
    with refused(AttributeError, "did you mean 'lr'"):
        opt.learning_rate = 0.1
    with pytest.raises(AttributeError):
        opt.step_count = 3


def test_a_subclass_keeps_its_own_attributes_and_shares_checkpoints():
    class Counting(fo.SGD):
        def __init__(self, params):
            self.calls = 0
            super().__init__(params, lr=1)

        def step(self, grads):
            self.calls += 1
            super().step(grads)

    p = np.ones(1)
    opt, plain = Counting(p), fo.SGD(p)
    opt.step(np.ones(1))
    plain.load_state_dict(opt.state_dict())
    assert (opt.calls, plain.step_count, p[0]) == (1, 1, 0)


@each_class
def test_arguments_after_lr_are_keyword_only(variant):
    assert variant.cls(np.ones(1), 0.125).lr == 0.125
    with pytest.raises(TypeError, match="positional"):
        variant.cls(np.ones(1), 0.125, 0.9)


def test_repr_shows_the_rate_and_the_hyperparameters():
    opt = fo.Momentum([np.ones(1), np.ones(1)], fo.schedules.cosine(0.1, 10), clip_norm=1)
    opt.lr_scale *= 0.5
    assert repr(opt) == (
        "Momentum(<2 arrays>, lr=0.5 * cosine(0.1, 10, 0.0), beta=0.9, nesterov=False, "
        "weight_decay=0.0, clip_norm=1)"
    )


def layers():
    return {"layers": [{"W": np.ones((2, 2)), "bias": np.ones(2)} for _ in range(2)]}


def selected(select):
    params = layers()
    fo.SGD(params, lr=0, groups=[fo.Group(select, lr=1)]).step(layers())
    moved = [
        (i, k) for i, layer in enumerate(params["layers"]) for k in layer if not layer[k].any()
    ]
    return [f"{i}/{k}" for i, k in moved]


def test_groups_select_by_glob_or_callable():
    assert selected("*bias") == ["0/bias", "1/bias"]
    assert selected("layers/1/*") == ["1/W", "1/bias"]
    assert selected("layers/[0]/?") == ["0/W"]
    assert selected(lambda name, array: array.ndim > 1 and "1" in name) == ["1/W"]


def test_a_name_with_brackets_selects_itself():
    params = {"w[0]": np.ones(1)}
    fo.SGD(params, groups=[fo.Group("w[0]", lr=1)]).step({"w[0]": [1]})
    assert_array_equal(params["w[0]"], 0)


def test_each_setting_comes_from_the_first_group_that_sets_it():
    params = {name: np.ones(1) for name in ("ab", "b", "c")}
    groups = [fo.Group("a*", lr=0.5), fo.Group("*b", lr=0.25, maximize=True)]
    fo.SGD(params, lr=1, groups=groups).step(dict.fromkeys(params, (1,)))
    assert [p[0] for p in params.values()] == [1.5, 1.25, 0]


def test_a_group_equals_an_optimizer_of_its_own():
    options = {"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0, "clip_value": 1, "ema": 0.5}
    a, b, a_alone, b_alone = np.ones((4, 4))
    opt = fo.AdamW([a, b], lr=0.1, groups=[fo.Group("1", **options)])
    opt.weight_decay = 0.3  # The group's override stays in force.
    for k in range(3):
        opt.step([np.arange(4.0) - k] * 2)
    assert bits(a) == trained(fo.AdamW(a_alone, lr=0.1, weight_decay=0.3), a_alone)
    assert bits(b) == trained(fo.AdamW(b_alone, lr=0.1, **options), b_alone)


def test_the_norm_is_taken_over_all_groups():
    a, b = np.zeros((2, 1))
    opt = fo.SGD([a, b], lr=1, clip_norm=1, groups=[fo.Group("1", lr=10)])
    assert opt.grad_norm is None
    opt.step([[3], [4]])
    assert_allclose([opt.grad_norm, a[0], b[0]], [5, -0.6, -8])


@pytest.mark.parametrize(
    ("groups", "kind", "message"),
    [
        ([fo.Group("bias")], ValueError, "matches no parameter; the names are 'layers/0/W', "),
        ([fo.Group("*BIAS")], ValueError, "Group('*BIAS') matches no parameter"),
        ([fo.Group(lambda name, array: False)], ValueError, "matches no parameter"),
        ([fo.Group("*", momentum=0.9)], TypeError, "sets 'momentum', which Adam does not take"),
        ([fo.Group("*", clip_norm=1)], ValueError, "clip_norm applies to a whole step"),
        ([fo.Group("*", lr_scale=-1)], ValueError, "lr_scale must be finite and at least 0"),
        ([{"params": "*"}], TypeError, "groups must hold fastoptim.Group objects"),
    ],
)
def test_a_bad_group_is_refused(groups, kind, message):
    with refused(kind, message):
        fo.Adam(layers(), groups=groups)


def test_select_must_be_a_glob_or_a_callable():
    with refused(TypeError, "select must be a glob or a callable"):
        fo.Group(["W", "b"])
