"""The rows of the report's tables. They hold only text and numbers, so they are also its JSON."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxpasses.passes.records import Site

_SHORT = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


def type_name(dtype: torch.dtype) -> str:
    return _SHORT.get(dtype) or str(dtype).removeprefix("torch.")


def operator_label(target: object) -> str:
    """aten._native_batch_norm_legit_functional.default is batch_norm."""
    parts = str(getattr(target, "__name__", target)).split(".")
    name = parts[1] if len(parts) > 2 else parts[0]
    name = name.removeprefix("_").removeprefix("native_").removeprefix("cudnn_").partition("_legit")[0]
    return "cast" if name in ("to_copy", "convert_element_type") else name


@dataclass(frozen=True)
class Place:
    """Where in the user's program something comes from."""

    location: str  # file:line
    code: str
    module: str

    @classmethod
    def of(cls, site: Site) -> Place:
        return cls(site.location, site.code, site.module)


@dataclass(frozen=True)
class Cast:
    graph: str  # "forward" or "backward", numbered if the model has graph breaks
    source: str
    target: str
    origin: str
    exact: bool
    kept: bool
    why: str
    place: Place


@dataclass(frozen=True)
class Promotion:
    graph: str
    operator: str
    stored: str
    computed: str
    accumulated: str | None
    place: Place


@dataclass(frozen=True)
class Output:
    name: str
    expected: str
    delivered: str
    repair: str


@dataclass(frozen=True)
class Region:
    number: int
    graph: str
    kernel: str  # small regions share one launch, and equal ones share a name
    operators: tuple[str, ...]
    shape: tuple[int, ...]  # of its largest tensor
    plan: str
    bytes_before: int
    bytes_after: int
    place: Place


@dataclass(frozen=True)
class AtenCall:
    graph: str
    operator: str
    why: str
    place: Place


@dataclass(frozen=True)
class GraphBreak:
    why: str
    place: Place


@dataclass(frozen=True)
class Error:
    """The norm of the difference from the float64 result, over that result's norm."""

    name: str
    dtype: str
    fxpasses: float
    eager: float
    absolute: bool  # the float64 result is zero, so nothing is divided by its norm


@dataclass(frozen=True)
class Overflow:
    """The first half value that is inf or NaN although nothing it was computed from is."""

    run: str  # "eager" or "fxpasses"
    graph: str
    operator: str
    dtype: str
    value: str  # "inf" or "NaN"
    place: Place


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    regions: tuple[int, ...]
    microseconds: float
    bytes: int
    share_of_peak: float
