"""Each update rule in plain NumPy, with the signature of its twin in `fastoptim.kernels`.

These functions are written from the formulas and share no code with the rest of the package, which
is tested against them. They update `p` and the state in place, compute in the dtype of `p`, and
do not check their arguments. The two quasi-Newton functions have no twin, and return their result.
"""

from fastoptim.reference._elementwise import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    ftrl,
    lion,
    momentum,
    nadam,
    radam,
    rmsprop,
    schedulefreeadamw,
    sgd,
)
from fastoptim.reference._quasi_newton import bfgs_update, lbfgs_direction
from fastoptim.reference._whole import adafactor, lamb, muon

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "bfgs_update",
    "ftrl",
    "lamb",
    "lbfgs_direction",
    "lion",
    "momentum",
    "muon",
    "nadam",
    "radam",
    "rmsprop",
    "schedulefreeadamw",
    "sgd",
]
