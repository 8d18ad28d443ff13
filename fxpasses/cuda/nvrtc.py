"""Source to cubin, through a disk cache. It needs cupy but no GPU."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from cupy_backends.cuda.libs import nvrtc

# cupy's own compile call would add -ftz=true, which flushes denormals, and needs a driver.
OPTIONS = ("--std=c++17", "--diag-suppress=177,186,514,550")


class CompileError(Exception):
    """Carries NVRTC's log."""


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FXPASSES_CACHE_DIR") or os.path.join(base, "fxpasses"))


def cubin(text: str, architecture: int) -> bytes:
    options = (*OPTIONS, f"-arch=sm_{architecture}")
    key = hashlib.sha256(repr((text, options, nvrtc.getVersion())).encode()).hexdigest()
    path = cache_folder() / f"{key}.cubin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[-32:] == _checksum(key, entry[:-32]):
            return entry[:-32]
    binary = _compile(text, options)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, path.name)
            draft.write_bytes(binary + _checksum(key, binary))
            draft.replace(path)  # atomic, so another process sees all of it or none
    return binary


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def _compile(text: str, options: tuple[str, ...]) -> bytes:
    program = nvrtc.createProgram(text, "fxpasses.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program) + b"\0"  # cupy drops the last byte, as if this were a C string
    except nvrtc.NVRTCError as error:
        raise CompileError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
