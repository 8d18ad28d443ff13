"""Loads and launches kernels on a CUDA device through cupy."""

from __future__ import annotations

import os
import tempfile
from array import array
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
import torch
from cupy.cuda.function import CPointer
from cupy_backends.cuda.api import driver, runtime

from fxpasses._torch import cuda_runtime, raw_allocator
from fxpasses.cuda import nvrtc
from fxpasses.cuda.launcher import Start
from fxpasses.cuda.limits import limits_of
from fxpasses.cuda.reproducer import compile_failure
from fxpasses.cuda.source import Source, full_text
from fxpasses.errors import FxPassesError
from fxpasses.fusion.schedule import Kernel

NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14  # CUfunction_attribute


class _Streams(dict[int, Any]):
    """cupy launches on any object that has a stream's `ptr`."""

    def __missing__(self, pointer: int) -> Any:
        return self.setdefault(pointer, SimpleNamespace(ptr=pointer))


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.allocate, self._current_device, self._current_stream = cuda_runtime()
        self.limits = limits_of(index)
        if self.limits.architecture < 80:
            raise FxPassesError(
                f"fxpasses kernels need compute capability 8.0 or later, and cuda:{index} is "
                f"sm_{self.limits.architecture}; use fxpasses.optimize for the passes alone"
            )
        self.kernels: dict[str, Any] = {}
        self._streams = _Streams()

    def load(self, sources: dict[Source, Kernel]) -> list[Start]:
        new = {source.code: source for source in sources if source.code not in self.kernels}

        def build(source: Source) -> bytes:
            try:
                return nvrtc.cubin(full_text(source), self.limits.architecture)
            except nvrtc.CompileError as error:
                raise compile_failure(sources[source], source, str(error)) from None

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 32)) as pool:
            self.load_compiled(new.values(), pool.map(build, new.values()))
        return list(map(self._starter, sources))

    def load_compiled(self, sources: Collection[Source], binaries: Iterable[bytes]) -> list[Start]:
        with torch.cuda.device(self.index):
            for source, binary in zip(sources, binaries, strict=True):
                self.kernels.setdefault(source.code, _raw_kernel(source, binary))
        return list(map(self._starter, sources))

    def _starter(self, source: Source) -> Start:
        """The parameters go as one struct, by its address, which costs cupy no conversion however many there are."""
        function, shared, scratch_bytes = self.kernels[source.code].kernel, source.shared_bytes, source.scratch_bytes
        streams, current_stream, index, threads = self._streams, self._current_stream, self.index, source.threads
        reserve, release = raw_allocator()

        def start(blocks: int, parameters: bytes) -> None:
            struct = array("q", parameters)
            function(
                (blocks,), (threads,), (CPointer(struct.buffer_info()[0]),), shared, streams[current_stream(index)]
            )

        def start_together(blocks: int, parameters: bytes) -> None:
            # cupy's own cooperative launch asks for the occupancy each time, and would shrink a grid that is too large.
            stream, struct = current_stream(index), array("q", parameters)
            struct.append(reserve(scratch_bytes, stream))
            try:
                runtime.setDevice(index)  # a thread that has launched nothing yet has no current context
                addresses = array("q", struct.buffer_info())
                driver.launchCooperativeKernel(
                    function.ptr, blocks, 1, 1, threads, 1, 1, shared, stream, addresses.buffer_info()[0]
                )
            finally:
                release(struct[-1])  # only later work on this stream can get the memory

        return start_together if source.cooperative else start

    def guard(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        index, current_device = self.index, self._current_device

        def on_device(*args: Any) -> Any:
            if current_device() == index:
                return launch(*args)
            with torch.cuda.device(index):
                return launch(*args)

        return launch if torch.cuda.device_count() == 1 else on_device


def _raw_kernel(source: Source, binary: bytes) -> cupy.RawKernel:
    with tempfile.TemporaryDirectory() as folder:  # RawModule reads a cubin only from a file
        path = Path(folder, f"{source.name}.cubin")
        path.write_bytes(binary)
        kernel = cupy.RawModule(path=str(path)).get_function(source.name)
        kernel.max_dynamic_shared_size_bytes = source.shared_bytes
    if source.cluster > 8:
        driver.funcSetAttribute(kernel.kernel.ptr, NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return kernel


@cache
def gpu(device: torch.device) -> Gpu:
    return Gpu(torch.cuda.current_device() if device.index is None else device.index)
