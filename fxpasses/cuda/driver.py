"""Launches a loaded kernel through cuLaunchKernelEx, which cupy does not wrap."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from cupy_backends.cuda.api import driver, runtime

COOPERATIVE, PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6  # CUlaunchAttributeID
MAX_PARAMETER_BYTES = 4096
_ATTRIBUTE = struct.Struct("i4xi60x")  # CUlaunchAttribute
_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig


class Buffers(threading.local):
    """Where a thread lays out a launch and the kernel's one parameter, a struct, for the driver to copy."""

    def __init__(self, index: int) -> None:
        runtime.setDevice(index)  # a thread that has launched nothing yet has no current context
        config, parameter = ctypes.create_string_buffer(_CONFIG.size), ctypes.create_string_buffer(MAX_PARAMETER_BYTES)
        self.places = config, memoryview(parameter).cast("B"), (ctypes.c_void_p * 1)(ctypes.addressof(parameter))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


@cache
def _attributes(names: tuple[int, ...]) -> Any:
    return ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(name, 1) for name in names))


def launcher(
    function: int, threads: int, shared: int, attributes: tuple[int, ...], buffers: Buffers
) -> Callable[[int, bytes, int], None]:
    """A function of the blocks, the packed parameters and the stream. Each of the `attributes` is switched on."""
    call, describe, handle = _library().cuLaunchKernelEx, _CONFIG.pack_into, ctypes.c_void_p(function)
    address, count = ctypes.addressof(_attributes(attributes)), len(attributes)

    def launch(blocks: int, parameters: bytes, stream: int) -> None:
        config, parameter, pointers = buffers.places
        describe(config, 0, blocks, 1, 1, threads, 1, 1, shared, stream, address, count)
        parameter[: len(parameters)] = parameters
        if status := call(config, handle, pointers, None):
            driver.check_status(status)

    return launch
