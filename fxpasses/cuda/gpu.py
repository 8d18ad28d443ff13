"""Loads and launches kernels on a CUDA device through cupy."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import cupy
import torch
from cupy_backends.cuda.api import driver

from fxpasses._torch import cuda_runtime, raw_allocator
from fxpasses.cuda import nvrtc
from fxpasses.cuda.driver import COOPERATIVE, PROGRAMMATIC_STREAM_SERIALIZATION, Buffers, launcher
from fxpasses.cuda.launcher import Pending, Start
from fxpasses.cuda.limits import limits_of
from fxpasses.cuda.reproducer import compile_failure
from fxpasses.cuda.source import Source, full_text
from fxpasses.errors import FxPassesError
from fxpasses.fusion.schedule import Kernel

NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14  # CUfunction_attribute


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
        with torch.cuda.device(index):
            self._buffers = Buffers(index)

    def load(self, sources: Iterable[tuple[Source, Kernel]]) -> list[tuple[Source, Pending]]:
        """Each source compiles while the next is being written, and then while Dynamo builds its guards."""
        order, binaries, pool = [], {}, ThreadPoolExecutor(min(os.cpu_count() or 1, 32))
        for source, kernel in sources:
            order.append(source)
            if source.code not in self.kernels and source.code not in binaries:
                binaries[source.code] = source, pool.submit(self._cubin, source, kernel)
        pool.shutdown(wait=False)

        def finish(wanted: Source) -> Start:
            for source, binary in list(binaries.values()):  # all of them, so that none fails after another has run
                self.add(source, binary.result())
            binaries.clear()
            return self.starter(wanted)

        return [(source, cache(partial(finish, source))) for source in order]

    def _cubin(self, source: Source, kernel: Kernel) -> bytes:
        try:
            return nvrtc.cubin(full_text(source), self.limits.architecture)
        except nvrtc.CompileError as error:
            raise compile_failure(kernel, source, str(error)) from None

    def add(self, source: Source, binary: bytes) -> None:
        with torch.cuda.device(self.index):
            self.kernels.setdefault(source.code, _raw_kernel(source, binary))

    def starter(self, source: Source) -> Start:
        """Calling the RawKernel would convert each argument, and shrink a cooperative grid that is too large."""
        attributes = (COOPERATIVE,) * source.cooperative
        attributes += (PROGRAMMATIC_STREAM_SERIALIZATION,) * (self.limits.architecture >= 90)
        function = self.kernels[source.code].kernel.ptr
        launch = launcher(function, source.threads, source.shared_bytes, attributes, self._buffers)
        current_stream, index, scratch_bytes = self._current_stream, self.index, source.scratch_bytes
        reserve, release = raw_allocator()

        def start(blocks: int, parameters: bytes) -> None:
            launch(blocks, parameters, current_stream(index))

        def start_with_scratch(blocks: int, parameters: bytes) -> None:
            stream = current_stream(index)
            scratch = reserve(scratch_bytes, stream)
            try:
                launch(blocks, parameters + scratch.to_bytes(8, "little"), stream)
            finally:
                release(scratch)  # only later work on this stream can get the memory

        return start_with_scratch if scratch_bytes else start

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
