# For type checkers. At run time this module is torch's own.
from torch.optim.swa_utils import *  # noqa: F403
