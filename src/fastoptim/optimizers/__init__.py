"""The optimizer classes."""

from fastoptim.optimizers.adadelta import Adadelta
from fastoptim.optimizers.adafactor import Adafactor
from fastoptim.optimizers.adagrad import Adagrad
from fastoptim.optimizers.adam import Adam, AdamW
from fastoptim.optimizers.adamax import Adamax
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.ftrl import FTRL
from fastoptim.optimizers.lamb import LAMB
from fastoptim.optimizers.lion import Lion
from fastoptim.optimizers.muon import Muon
from fastoptim.optimizers.nadam import NAdam
from fastoptim.optimizers.radam import RAdam
from fastoptim.optimizers.rmsprop import RMSprop
from fastoptim.optimizers.schedule_free import ScheduleFreeAdamW
from fastoptim.optimizers.sgd import SGD, Momentum

__all__ = [
    "FTRL",
    "LAMB",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
]
