"""Holds a module's frozen parameters once, for the user's module, its private copy and fedtypes' arrays.

They all are copy-on-write clones of one tensor: whoever writes gets memory of its own, and the others never
see the change.
"""

import copy
import ctypes
import mmap
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fedtypes.core.shared import LEAST_SHARED_BYTES, find_shared, share_memory

_MADV_PAGEOUT = 21
_PART_ELEMENTS = 2**21
# By the id of a shared array and a device, the tensor with its values. An entry goes when its array does.
_tensors: dict[tuple[int, Any], Any] = {}


def copy_module(module: Any) -> Any:
    """A deep copy, whose frozen parameters take no memory of their own."""
    copies = {}
    for parameter in filter(_is_frozen, module.parameters()):
        copies[id(parameter)] = torch.nn.Parameter(_clone(parameter.detach()), requires_grad=False)
    # Pruning leaves results of autograd in attributes, which `deepcopy` refuses.
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    return copy.deepcopy(module, copies)


def to_array(tensor: Any) -> np.ndarray:
    """The present values. Those of a large frozen parameter are a shared array, and not a copy."""
    if not _is_frozen(tensor) or tensor.nbytes < LEAST_SHARED_BYTES:
        return _copy_out(tensor)
    kept = _clone(tensor.detach())
    dtype = torch.empty(0, dtype=kept.dtype).numpy().dtype
    array = share_memory(kept, _address(kept), tuple(kept.shape), dtype)
    _remember(array, kept)
    return array


def bind(tensor: Any, array: np.ndarray) -> None:
    """Gives a tensor of the private module these values. A shared array is copied once at most."""
    if not _is_frozen(tensor):
        with torch.no_grad():
            tensor.copy_(torch.from_numpy(np.require(array, requirements=["C", "W"])))
        return
    shared = find_shared(array)
    values = _tensors.get((id(shared), tensor.device))
    if values is None:
        values = torch.from_numpy(np.array(array, order="C")).to(tensor.device, copy=True)
        if shared is not None:
            _remember(shared, values)
    tensor.data = torch._lazy_clone(values)


def read_back(tensor: Any, array: np.ndarray) -> np.ndarray:
    """The values of a tensor that was bound to `array`: that very array, if frozen and not written."""
    return array if _is_frozen(tensor) and torch._C._is_cow_tensor(tensor) else _copy_out(tensor)


def holds(tensor: Any, array: np.ndarray) -> bool:
    """Whether a frozen parameter has the values of this shared array, which a write would only copy."""
    shared = find_shared(array)
    values = _tensors.get((id(shared), tensor.device)) if _is_frozen(tensor) else None
    if (
        values is None
        or values.dtype != tensor.dtype
        or values.shape != tensor.shape
        or not tensor.is_contiguous()
    ):
        return False
    if _address(tensor) == _address(values):
        return True
    return all(torch.equal(*pair) for pair in zip(_read_in_parts(tensor), _parts(values)))


def _is_frozen(tensor: Any) -> bool:
    return type(tensor) is torch.nn.Parameter and not tensor.requires_grad and tensor.layout == torch.strided


def _copy_out(tensor: Any) -> np.ndarray:
    # A plain `numpy()` counts as a write, which would end the sharing.
    array: np.ndarray = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()
    return array


def _address(tensor: Any) -> int:
    """Unlike `data_ptr`, this does not count as a write."""
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())


def _remember(array: np.ndarray, tensor: Any) -> None:
    key = id(array), tensor.device
    if key not in _tensors:
        _tensors[key] = tensor
        weakref.finalize(array, _tensors.pop, key)


def _clone(tensor: Any) -> Any:
    """The same values on the CPU in C order, which no later write to `tensor` reaches."""
    if tensor.is_cpu and tensor.is_contiguous() and not _is_borrowed(tensor) and not tensor.is_shared():
        return torch._lazy_clone(tensor)
    own = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    _page_out(tensor)
    return own


def _is_borrowed(tensor: Any) -> bool:
    """Whether NumPy or a file holds the memory too, and could write to it behind PyTorch's back."""
    return not tensor.untyped_storage().resizable()


def _parts(tensor: Any) -> Any:
    return tensor.detach().view(-1).split(_PART_ELEMENTS)


def _read_in_parts(tensor: Any) -> Iterator[Any]:
    """The parts of a tensor in C order, of which only one is in memory at a time if it maps a file."""
    for part in _parts(tensor):
        yield part
        _page_out(part)


def _page_out(tensor: Any) -> None:
    """Advises Linux that borrowed memory is not needed soon. It changes no value.

    A pretrained module usually maps its file, whose pages would stay resident now that they have been read.
    """
    if sys.platform == "linux" and tensor.is_cpu and tensor.is_contiguous() and _is_borrowed(tensor):
        address = _address(tensor)
        start = address - address % mmap.PAGESIZE
        length = address + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)
