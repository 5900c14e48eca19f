"""Holds a module's parameters once, for the user's module, its private copy and fedtypes' arrays.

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

from fedtypes.core.shared import LEAST_SHARED_BYTES, find_shared, immutable_memory, share_memory

_MADV_PAGEOUT = 21
_PART_ELEMENTS = 2**21
# By the id of a shared array and a device, the tensor with its values. An entry goes when its array does.
_tensors: dict[tuple[int, Any], Any] = {}
# By their place in memory, the immutable arrays of trainable parameters.
_trainable: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


def copy_module(module: Any) -> Any:
    """A deep copy, whose parameters take no memory of their own."""
    copies = {}
    for parameter in module.parameters():
        if _is_frozen(parameter) or (_is_large_parameter(parameter) and _is_sole_owner(parameter)):
            copies[id(parameter)] = torch.nn.Parameter(_clone(parameter.detach()), parameter.requires_grad)
    # Pruning leaves results of autograd in attributes, which `deepcopy` refuses.
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    return copy.deepcopy(module, copies)


def to_array(tensor: Any) -> np.ndarray:
    """The present values. A large parameter is not copied: its array is immutable, and shared if frozen."""
    if not _is_large_parameter(tensor):
        return _copy_out(tensor)
    kept = _clone(tensor.detach())
    if tensor.requires_grad:
        return _trainable.setdefault(_place(kept), immutable_memory(kept, *_place(kept)))
    if _place(kept) in _trainable:  # To share that memory would make an earlier model's states read-only.
        kept = kept.clone()
    array = share_memory(kept, *_place(kept))
    _remember(array, kept)
    return array


def bind(tensor: Any, array: np.ndarray) -> None:
    """Gives a tensor of the private module these values. A shared array is copied once at most."""
    if not _is_frozen(tensor):
        if not (_is_large_parameter(tensor) and _lies_in(tensor, array)):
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


def _is_plain_parameter(tensor: Any) -> bool:
    return type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided


def _is_frozen(tensor: Any) -> bool:
    return _is_plain_parameter(tensor) and not tensor.requires_grad


def _is_large_parameter(tensor: Any) -> bool:
    return _is_plain_parameter(tensor) and tensor.nbytes >= LEAST_SHARED_BYTES


def _is_sole_owner(tensor: Any) -> bool:
    """Whether no other tensor has its memory, which another library could write to through DLPack."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # Older builds without CUDA cannot tell.
        return False
    storage = tensor.untyped_storage()  # This is the second reference.
    return _can_clone_lazily(tensor) and torch._C._storage_Use_Count(storage._cdata) == 2


def _copy_out(tensor: Any) -> np.ndarray:
    # A plain `numpy()` counts as a write, which would end the sharing.
    array: np.ndarray = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()
    return array


def _address(tensor: Any) -> int:
    """Unlike `data_ptr`, this does not count as a write."""
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())


def _place(tensor: Any) -> tuple[int, tuple[int, ...], np.dtype[Any]]:
    return _address(tensor), tuple(tensor.shape), torch.empty(0, dtype=tensor.dtype).numpy().dtype


def _lies_in(tensor: Any, array: np.ndarray) -> bool:
    """Whether a trainable parameter is still a clone of this array, which no write has parted from it."""
    return bool(tensor.is_contiguous()) and _trainable.get(_place(tensor)) is array


def _remember(array: np.ndarray, tensor: Any) -> None:
    key = id(array), tensor.device
    if key not in _tensors:
        _tensors[key] = tensor
        weakref.finalize(array, _tensors.pop, key)


def _clone(tensor: Any) -> Any:
    """The same values on the CPU in C order, which no later write to `tensor` reaches."""
    if _can_clone_lazily(tensor):
        return torch._lazy_clone(tensor)
    own = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    _page_out(tensor)
    return own


def _can_clone_lazily(tensor: Any) -> bool:
    if not tensor.is_cpu or not tensor.is_contiguous():
        return False
    return not (_is_borrowed(tensor) or tensor.is_shared() or tensor.is_pinned())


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
