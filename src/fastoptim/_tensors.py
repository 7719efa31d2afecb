"""torch tensors as NumPy arrays. Nothing here imports torch, since the NumPy classes use it too."""

from typing import Any

from fastoptim._types import Array


def is_tensor(value: Any) -> bool:
    """Whether it is torch's. Other libraries' arrays go through `np.asarray`."""
    return hasattr(type(value), "untyped_storage")


def is_truncated(tensor: Any) -> bool:
    """Whether a strided tensor reaches past its storage, which torch lets shrink under it."""
    last: int = tensor.storage_offset()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if not length:
            return False
        last += (length - 1) * stride
    return bool((last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes())


def as_ndarray(tensor: Any) -> Array:
    """Shares the tensor's memory, unless NumPy lacks its dtype. An error ends a sentence."""
    try:
        if is_truncated(tensor):
            raise RuntimeError("its storage is missing, or shorter than its shape")
        tensor = tensor.detach().resolve_neg()
        is_narrow = tensor.itemsize < 4 and tensor.is_floating_point()
        array: Array = (tensor.float() if is_narrow else tensor).numpy()
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"cannot be read ({str(error).splitlines()[0]})") from error
    return array
