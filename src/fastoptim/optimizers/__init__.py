"""The optimizer classes."""

from fastoptim.optimizers.adadelta import Adadelta
from fastoptim.optimizers.adagrad import Adagrad
from fastoptim.optimizers.adam import Adam, AdamW
from fastoptim.optimizers.adamax import Adamax
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.lion import Lion
from fastoptim.optimizers.nadam import NAdam
from fastoptim.optimizers.radam import RAdam
from fastoptim.optimizers.rmsprop import RMSprop
from fastoptim.optimizers.sgd import SGD, Momentum

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Momentum",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
]
