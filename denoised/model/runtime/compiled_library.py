"""Load and call what the compiler has made."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor


class CompileError(Exception):
    pass


class Library:
    """A compiled function from tensors to a tensor.

    It is called through AOTInductor's C interface, because torch's own loader holds the GIL for the whole
    evaluation, which would stall leases and Redis writes. That takes private functions of torch, which is why
    pyproject.toml allows no later torch than has been tested.
    """

    def __init__(self, path: Path, callers: int) -> None:
        self._library, self._model = ctypes.CDLL(str(path)), ctypes.c_void_p()
        create = self._library.AOTInductorModelContainerCreateWithDevice
        if create(ctypes.byref(self._model), ctypes.c_size_t(callers), b"cpu", None):
            raise CompileError(f"{path} did not load")

    def __call__(self, *arguments: Tensor) -> Tensor:
        capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors([each.contiguous() for each in arguments])
        inputs = (ctypes.c_void_p * len(arguments))(*(_capsule_pointer(capsule, None) for capsule in capsules))
        output, count = ctypes.c_void_p(), ctypes.c_size_t(len(arguments))
        run = self._library.AOTInductorModelContainerRun
        if run(self._model, inputs, count, ctypes.byref(output), ctypes.c_size_t(1), None, None):
            raise MemoryError("a compiled library failed")  # With the shapes that it takes, only an allocation can.
        # The form of this function for a single tensor never frees it.
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([_new_capsule(output, None, None)])[0]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
