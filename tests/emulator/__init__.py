"""A target that compiles the generated CUDA with g++ and runs it on CPU tensors, checking bounds and races."""

import ctypes
import hashlib
import struct
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from fxpasses.cuda.launcher import make_launchers
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.nvrtc import cache_folder
from fxpasses.cuda.source import HEADERS, header

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-fPIC", "-w", "-fno-strict-aliasing", "-fwrapv"]
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # a GPU faults where x86 does not
RACES = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]

# So small that modest tensors need clusters, cooperative grids and second reads.
TINY_HOPPER = Limits(90, processors=4, threads=1024, shared=64 << 10, l2=64 << 10, bandwidth=1e5)
TINY_AMPERE = Limits(80, processors=3, threads=1024, shared=64 << 10, l2=64 << 10, bandwidth=1e5)


def build(text, suffix, *flags):
    path = cache_folder() / "emulator" / (hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            Path(private, "source.cpp").write_text(text)
            command = ["g++", *FLAGS, *flags, "source.cpp", "-o", "built", *["-lm", "-lgcc"] * (suffix == ".so")]
            result = subprocess.run(command, cwd=private, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[:4000] + text[-8000:]
            Path(private, "built").replace(path)
    return str(path)


@cache
def scheduler():
    library = ctypes.CDLL(build((HERE / "scheduler.cpp").read_text(), ".so", "-shared", "-O1"), ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_char_p
    return library


@cache
def precompiled_headers():
    text = "\n".join([(HERE / "runtime.h").read_text(), *map(header, HEADERS[1:])])
    return build(text, ".gch", *RACES, "-x", "c++-header").removesuffix(".gch")


@cache
def entry_point(name, code):
    scheduler()
    text = f'{code}\nextern "C" void entry(const void* a) {{ {name}(*(const Arguments*)a); }}'
    return ctypes.CDLL(build(text, ".so", *RACES, "-shared", "-nodefaultlibs", "-include", precompiled_headers())).entry


class Emulator:
    device_type = "cpu"

    def __init__(self, limits=TINY_HOPPER):
        self.limits = limits
        self.launched = []  # the Source of every launch
        self._tensors = []

    def launchers(self, schedule):
        return make_launchers(schedule, lambda device: self)

    def allocate(self, shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0xFF)
        self._tensors.append(tensor)
        return tensor

    def guard(self, launch):
        def tracked(*args):
            self._tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
            try:
                return launch(*args)
            finally:
                self._tensors = []

        return tracked

    def load(self, sources):
        return [(source, lambda source=source: partial(self._start, source)) for source, _ in sources]

    def _start(self, source, blocks, parameters):
        assert source.shared_bytes + 1024 <= self.limits.shared and source.cluster <= self.limits.cluster
        if source.cooperative:
            resident = min(self.limits.threads // source.threads, self.limits.shared // (source.shared_bytes + 1024))
            assert blocks <= min(resident, source.plans[0].resident) * self.limits.processors
        if source.scratch_bytes:
            parameters += struct.pack("q", self.allocate((source.scratch_bytes,), (1,), torch.uint8).data_ptr())
        ends = []
        for tensor in self._tensors:
            span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
            ends += [tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()]
        self.launched.append(source)
        failure = scheduler().emulator_launch(
            entry_point(source.name, source.code),
            parameters,
            blocks,
            source.threads,
            source.cluster,
            source.cooperative,
            source.shared_bytes,
            (ctypes.c_size_t * len(ends))(*ends),
            len(self._tensors),
        )
        if failure:
            raise RuntimeError(f"{source.name}: {failure.decode()}")


EMULATOR = Emulator()
