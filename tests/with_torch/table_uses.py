"""Ways to read or edit a table's weight or state. Each takes the tensor and returns what it saw."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import safetensors.torch
import torch
from adapter_pair import through_a_file
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import to_dlpack


def as_data_of_another(w):
    other = torch.empty(0)
    other.data = w
    return other


def under(context, use):
    def run(w):
        with context():
            return use(w)

    return run


def in_a_thread(w):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.clone, w).result()


def swapped(w):
    other = torch.zeros(w.shape, dtype=w.dtype)
    other = nn.Parameter(other) if w.requires_grad else other
    torch.utils.swap_tensors(w, other)
    return other


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Subclass(torch.Tensor):
    pass


def jagged_ids():
    return torch.nested.nested_tensor([torch.arange(5), torch.arange(2)], layout=torch.jagged)


def look_up(w):
    return nn.functional.embedding(torch.arange(40), w)


# These return a copy, so rows may wait again afterwards.
COPIES = {
    "index": lambda w: w[torch.tensor([0, 9, 8000])],
    "item": lambda w: w[1, 2].item() // 1e-6,
    "product": lambda w: torch.ones(w.shape[1], dtype=w.dtype) @ w.T,
    "in a list": lambda w: torch.cat([w, w]),
    "by keyword": lambda w: torch.neg(input=w),
    "foreach": lambda w: torch._foreach_norm([w])[0].detach(),
    "repr": repr,
    "tolist": lambda w: torch.tensor(w.tolist()[:5], dtype=w.dtype),
    "tensor": torch.tensor,
    "as_tensor": lambda w: torch.as_tensor(w, dtype=torch.complex128),
    "copy into": lambda w: torch.empty(w.shape, dtype=w.dtype).copy_(w),
    "strides": lambda w: (w.stride(), w.is_contiguous(), w.untyped_storage().nbytes() >= w.nbytes),
    "data_ptr": lambda w: w.data_ptr() == w.detach().data_ptr(),
    "save": through_a_file,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "deepcopy": copy.deepcopy,
    "safetensors": lambda w: safetensors.torch.load(safetensors.torch.save({"w": w.data}))["w"],
    "lookup": look_up,
    "bag": lambda w: nn.functional.embedding_bag(torch.arange(40).view(8, 5), w, mode="max"),
    "lookup of jagged ids": lambda w: nn.functional.embedding(jagged_ids(), w).values(),
    "lookup in C++": lambda w: torch.ops.aten.embedding(w, torch.arange(40)),
    "lookup without grad": under(torch.no_grad, look_up),
    "lookup in inference mode": under(torch.inference_mode, look_up),
    "lookup under autocast": under(lambda: torch.autocast("cpu"), look_up),
    "function mode": under(Functions, look_up),
    "dispatch mode": under(Operators, look_up),
    "inference mode": under(torch.inference_mode, torch.clone),
    "no torch functions": under(torch._C.DisableTorchFunction, lambda w: w.data.clone()),
    "another subclass": lambda w: torch.Tensor(torch.ones(()).as_subclass(Subclass).double() * w),
    "vmap": lambda w: torch.vmap(torch.sum)(w),
    "func.grad": lambda w: torch.func.grad(lambda w: w.sin().sum())(w).detach(),
    "thread": in_a_thread,
}

# These return something that shares the tensor's memory, and so must follow later steps.
ALIASES = {
    "itself": lambda w: w,
    "data": lambda w: w.data,
    "detach": lambda w: w.detach(),
    "view": lambda w: w.detach()[3:].T,
    "numpy": lambda w: w.detach().numpy(),
    "dlpack": lambda w: np.from_dlpack(w.detach()),
    "dlpack of itself": lambda w: torch.from_dlpack(to_dlpack(w.contiguous())),
    "subclass": lambda w: w.as_subclass(Subclass),
    "storage": lambda w: w.untyped_storage(),
    "parameter": nn.Parameter,
    "its own type": lambda w: type(w)(w.detach()),
    "pretrained": lambda w: nn.Embedding.from_pretrained(w).weight,
    "shallow copy": copy.copy,
    "as data": as_data_of_another,
    "set_": under(torch.no_grad, lambda w: torch.empty(0, dtype=w.dtype).set_(w)),
    "variable": torch.autograd.Variable,
    "shallow copy in C++": under(torch._C.DisableTorchFunction, lambda w: w.data),
    "shared": lambda w: w.share_memory_(),
    "sent to a process": lambda w: pickle.loads(ForkingPickler.dumps(w)),
}


def values_of(alias):
    if isinstance(alias, torch.UntypedStorage):
        return torch.empty(0, dtype=torch.float64).set_(alias).clone()
    return torch.as_tensor(alias).detach().as_subclass(torch.Tensor).clone()


EDITS = {
    name: under(torch.no_grad, edit)
    for name, edit in {
        "scale": lambda w: w.mul_(0.5) is w,
        "set a row": lambda w: w.__setitem__(2, 0.25),
        "write data": lambda w: w.data.clamp_(max=0.5).sum(),
        "assign data": lambda w: setattr(w, "data", torch.ones(w.shape, dtype=w.dtype)),
        "out": lambda w: torch.abs(torch.ones(w.shape, dtype=w.dtype), out=w) is w,
        "init": lambda w: nn.init.constant_(w, 0.5) is w,
        "write numpy": lambda w: w.detach().numpy()[:4].fill(0.125),
        "set_": lambda w: w.set_(torch.ones(w.shape, dtype=w.dtype)) is w,
        "renorm": lambda w: nn.functional.embedding(torch.arange(5), w, max_norm=0.01),
        "swap": swapped,
    }.items()
}
