"""Writes the CUDA statements for IR values at one point of the iteration space, or at one vector of points."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fxpasses.cuda.frame import Frame, array, block, c_type, guarded, literal, unrolled
from fxpasses.cuda.words import Words, covering_words
from fxpasses.fusion.builder import is_narrow
from fxpasses.fusion.index import ZERO, Axis, Indirect, Poly
from fxpasses.fusion.ir import Access, Mask, Value, shape_of, span_of, term_of
from fxpasses.fusion.operators import OPERATORS, REDUCERS
from fxpasses.passes.dtypes import holds

SMALL_BYTES = 1 << 20  # a tensor that is worth keeping in L2 whatever else happens
TERMS = 4  # of a series, that are loaded together


@dataclass(frozen=True)
class Operand:
    name: str
    varies: bool = False  # it is a Vec; otherwise all lanes share it

    def __str__(self) -> str:
        return f"{self.name}[l]" if self.varies else self.name


@dataclass(frozen=True)
class Fetch:
    """A load, apart from its first use, so that several can be in flight."""

    type: str
    statement: str  # assigns to {}
    varies: bool
    unpack: str = ""
    copy: str | None = None  # starts an asynchronous copy to {} in shared memory instead
    address: str | None = None  # of a vector that is sure to lie inside its tensor


def lane_axis(lanes: int) -> Poly:
    return Poly.of(Axis(Poly.of(lanes), "(I)l")) if lanes > 1 else ZERO


def _pads_load_with_zero(test: Value, inside: Value, outside: Value) -> bool:
    load, fill = _before_casts(inside), _before_casts(outside)
    is_zero = fill.op == "const" and fill.attr == 0 and math.copysign(1, fill.attr) > 0
    return is_zero and test.op == "inside" and load.op == "load" and load.attr.mask == test.attr


def _before_casts(value: Value) -> Value:
    """As far as they keep zero, which e8m0 does not have."""
    while value.op == "cast" and all(holds(x.dtype, torch.bool) for x in (value, *value.args)):
        value = value.args[0]
    return value


@dataclass
class Scope:
    frame: Frame
    lines: list[str]
    coordinates: dict[Any, Poly]  # of each axis, in terms of C variables
    lane: Poly = ZERO
    provide: Callable[[Value], Operand | None] = lambda value: None  # has the first say on every value
    written: Container[Node] = ()  # the tensors that this kernel also stores
    once: str = "false"  # whether to tell L2 that the vectors it loads and stores are not needed again
    ragged: bool = False  # only the lanes in the mask `lanes` exist
    answers: str | None = None  # whether the thread answers for this point; one past the edge has meaningless results
    unrolled: dict[Any, tuple[Poly, Poly]] = field(default_factory=dict)  # axes as a thread's origin plus a constant
    known: dict[Value, Operand] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.varying: set[Any] = set(self.lane.leaves)
        self.lanes = self.lane.variables[0].extent.hint if self.lane.variables else 1  # type: ignore[union-attr]
        self.coordinates = {**self.frame.rewritten, **self.coordinates}

    def value(self, value: Value) -> Operand:
        if value not in self.known:
            self.known[value] = self.provide(value) or self.compute(value)
        return self.known[value]

    def vector(self, value: Value) -> str:
        operand = self.value(value)
        return operand.name if operand.varies else f"spread<{self.lanes}>({operand})"

    def define(self, dtype: torch.dtype, expression: str, varies: bool) -> Operand:
        name = self.frame.name("v")
        if varies:
            self.lines.append(f"Vec<{c_type(dtype)}, {self.lanes}> {name}; {self.each(f'{name}[l] = {expression};')}")
        else:
            self.lines.append(f"const {c_type(dtype)} {name} = {expression};")
        return Operand(name, varies)

    def bind(self, expression: str, varies: bool) -> Operand:
        """Names a whole Vec, or a scalar."""
        name = self.frame.name("v")
        self.lines.append(f"const auto {name} = {expression};")
        return Operand(name, varies)

    def each(self, statement: str) -> str:
        return f"FXP_EACH({self.lanes}) {statement}"

    def index(self, poly: Poly) -> Poly:
        for leaf in poly.leaves:
            if isinstance(leaf, Indirect) and leaf not in self.coordinates:
                operand = self.value(leaf.value)
                axis = Axis(self.frame.size(leaf.extent), f"(I){operand}")
                self.coordinates[leaf] = Poly.of(axis)
                self.varying.update([axis] * operand.varies)
        return poly.substitute(self.coordinates)

    def varies(self, index: Poly) -> bool:
        return not self.varying.isdisjoint(index.leaves)

    def condition(self, mask: Mask, lane_exists: bool = False) -> tuple[str, bool]:
        tests, varies = [], False
        for index in map(self.index, mask):
            if self.varies(index) and not self.varies(index // self.lanes):
                index //= self.lanes  # a boundary between vectors: one test serves every lane
            varies |= self.varies(index)
            tests += [f"{self.frame.text(index)} >= 0"] * (not index.is_nonnegative)
        if lane_exists and self.ragged:
            tests, varies = [*tests, "has_lane(lanes, l)"], True
        return " && ".join(tests), varies

    def compute(self, value: Value) -> Operand:
        attr, frame = value.attr, self.frame
        match value.op:
            case "const":
                return Operand(literal(attr, value.dtype))
            case "scalar":
                return self.define(value.dtype, f"cast<{c_type(value.dtype)}>({frame.parameter(value)})", False)
            case "index":
                index = self.index(attr)
                return self.define(value.dtype, frame.text(index), self.varies(index))
            case "inside":
                test, varies = self.condition(attr)
                return self.define(value.dtype, test or "true", varies)
            case "load":
                fetch, name = self.fetch(attr), frame.name("f")
                self.lines.append(f"{fetch.type} {name}; {fetch.statement.replace('{}', name)}")
                return self.bind(name + fetch.unpack, fetch.varies)
            case "series":
                return self.series(value)
            case "random":
                return self.random(self.value(value.args[0]), self.value(value.args[1]), self.index(attr))
            case "checked":
                position = self.value(value.args[0])
                used, varies = self.condition(attr[1], lane_exists=position.varies)
                used = " && ".join(filter(None, [self.answers, used])) or "true"
                call = f"checked_index({position}, {frame.text(frame.size(attr[0]))}, {used}, out_of_range)"
                return self.define(value.dtype, call, varies or position.varies)
            case "where" if _pads_load_with_zero(*value.args) and not self.condition(value.args[0].attr)[1]:
                return self.value(value.args[1])  # a load that all lanes skip gives zero already
        return self.arithmetic(value, [self.value(arg) for arg in value.args])

    def arithmetic(self, value: Value, args: list[Operand]) -> Operand:
        varies, dtype = any(arg.varies for arg in args), value.args[-1].dtype
        if value.op == "cast":
            return self.bind(f"cast<{c_type(value.dtype)}>({args[0].name})", varies)
        if value.op == "bitcast":
            return self.define(value.dtype, f"bit_cast<{c_type(value.dtype)}>({args[0]})", varies)
        if value.op == "field":
            member = REDUCERS[value.args[0].attr.kind].fields[value.attr]
            return self.define(value.dtype, f"{args[0]}.{member}", varies)
        operator = OPERATORS[value.op]
        if operator.packed and is_narrow(dtype):
            vectors = ", ".join(self.vector(x) if varies else f"spread<1>({self.value(x)})" for x in value.args)
            return self.bind(
                f"packed<Pair<{c_type(dtype)}>::{operator.packed}>({vectors}){'[0]' * (not varies)}", varies
            )
        template = operator.cuda if dtype.is_floating_point else operator.integer or operator.cuda
        return self.define(value.dtype, template.format(*args, f="f" * (dtype == torch.float32)), varies)

    def series(self, value: Value) -> Operand:
        """Lanes may differ in their numbers of terms."""
        number = Poly.of(Axis(self.frame.size(shape_of(value.attr[0].tensor)[0]) + TERMS, "(term + u)"))
        fetch, count = self.fetch(term_of(value, number)), self.frame.text(self.index(value.attr[2]))
        total = Operand(self.frame.name("v"), fetch.varies)
        each, element = self.each if fetch.varies else str, c_type(value.dtype)
        stop = "if (term + u >= most) break;"
        add = each(f"if (term + u < {count}) {total} += cast<{element}>({Operand('x', fetch.varies)});")
        body = [array(fetch.type, "terms", TERMS), *unrolled(TERMS, [fetch.statement.replace("{}", "terms[u]")])]
        body += unrolled(TERMS, [stop, f"const auto x = terms[u]{fetch.unpack};", add])
        loop = ["#pragma unroll 1", *block(f"for (I term = 0; term < most; term += {TERMS})", body)]
        self.lines.append(f"{f'Vec<{element}, {self.lanes}>' if fetch.varies else element} {total.name} = {{}};")
        self.lines += block("", ["I most = 0;", each(f"most = max(most, (I){count});"), *loop])
        return total

    def random(self, seed: Operand, stream: Operand, position: Poly) -> Operand:
        first = self.first_lane(position)
        if first is not None and self.lanes % 4 == 0 and first.multiple_of(4):
            return self.bind(f"uniform_vector<{self.lanes}>({seed}, {stream}, {self.frame.text(first)})", True)
        return self.define(
            torch.float32, f"uniform({seed}, {stream}, {self.frame.text(position)})", self.varies(position)
        )

    def first_lane(self, index: Poly) -> Poly | None:
        """Lane 0's value, if the others follow it one by one."""
        return index - self.lane if self.lanes > 1 and not self.varies(index - self.lane) else None

    def pointer(self, access: Access, address: Poly) -> str:
        """What unrolling makes constant is added last, or the compiler would form each address anew."""
        offset = ZERO
        for axis, (origin, step) in self.unrolled.items():
            if stride := address.stride(axis).constant:
                address, offset = address + (origin - Poly.of(axis)) * stride, offset + step * stride
        parts = [self.frame.text(part) for part in (address, offset) if part != 0]
        return " + ".join([self.frame.parameter(access.tensor), *parts])

    def alignment(self, access: Access, first: Poly) -> tuple[int, int, int]:
        """The elements in one instruction at best, and `modulus` and `rest` such that the vector starts at `rest`."""
        word = min(self.lanes, 16 // access.dtype.itemsize)
        factors = dict(first.terms)
        constant = factors.pop((None, ()), 0) + self.frame.offsets.get(access.tensor, 0)
        modulus = math.gcd(word, *factors.values())
        return word, modulus, constant % modulus

    def is_tiled(self, access: Access, first: Poly) -> bool:
        """Whether vectors like this one fill the tensor exactly. Then one lane that exists puts all of it inside."""
        whole = self.frame.size(span_of(access.tensor)).multiple_of(self.lanes) and first.multiple_of(self.lanes)
        return whole and not self.answers  # a thread past the edge has no lane at all

    def words(self, access: Access, address: Poly) -> Words | None:
        if self.lanes == 1 or not self.varies(address):
            return None
        each = [address.substitute({self.lane.leaves[0]: Poly.of(lane)}) for lane in range(self.lanes)]
        offset = self.frame.offsets.get(access.tensor, 0)
        return None if self.varies(each[0]) else covering_words(each, offset, access.dtype.itemsize)

    def fetch(self, access: Access) -> Fetch:
        frame, element, itemsize = self.frame, c_type(access.dtype), access.dtype.itemsize
        pointer, address, span = frame.parameter(access.tensor), self.index(access.address), span_of(access.tensor)
        use = "PLAIN" if access.tensor in self.written else "READ_ONLY"
        wanted, mask_varies = self.condition(access.mask)
        # Where the mask differs between lanes, all are loaded, though some may lie outside the tensor.
        masked_out = mask_varies and not access.address.is_below(span)
        strays = self.ragged or masked_out

        def load_at(first: Poly, lanes: int, aligned: int, overhangs: bool) -> tuple[str, str]:
            """A vector's place, as the headers take it, and its load."""
            at = self.pointer(access, first)
            at = f"{pointer}, (I){frame.text(first)}, (I){frame.text(frame.size(span))}" if overhangs else at
            at += f", {self.once if access.bytes > SMALL_BYTES else 'false'}"
            load = f"load_vector<{use}, {lanes}, {aligned}>({at})"
            return at, f"{wanted} ? {load} : Packed<{element}, {lanes}>()" if wanted and not mask_varies else load

        if (first := self.first_lane(address)) is not None:
            word, modulus, rest = self.alignment(access, first)
            aligned, lanes, unpack = math.gcd(modulus, rest), self.lanes, ".unpack()"
            if rest and modulus == word:  # load the aligned words around it
                first, aligned, lanes, unpack = first - rest, word, lanes + word, f".unpack<{lanes}, {rest}>()"
            if aligned == word or aligned * itemsize >= 4:
                overhangs = masked_out or lanes > self.lanes or (self.ragged and not self.is_tiled(access, first))
                at, load = load_at(first, lanes, aligned, overhangs)
                copies = aligned == word and lanes == self.lanes and lanes * itemsize >= 16 and not wanted
                copy = f"copy_vector({{}}, {at});" if copies else None
                inside = None if overhangs or wanted else self.pointer(access, first)
                return Fetch(f"Packed<{element}, {lanes}>", f"{{}} = {load};", True, unpack, copy, inside)
        elif words := self.words(access, address):
            width = words.width
            overhangs = strays or frame.offsets.get(access.tensor, 0) % width > 0 or not span.multiple_of(width)
            loads = [
                f"{{}}.word[{i}] = {load_at(at, width, width, overhangs)[1]};" for i, at in enumerate(words.starts)
            ]
            pick = f".pick<{', '.join(map(str, words.places))}>()"
            return Fetch(f"Words<{element}, {width}, {len(loads)}>", " ".join(loads), True, pick)
        varies = self.varies(address) or mask_varies
        wanted = self.condition(access.mask, lane_exists=varies)[0]
        load = f"load<{use}>({self.pointer(access, address)})"
        load = f"{wanted} ? {load} : ({element})cast<{element}>(0)" if wanted else load
        if varies:
            return Fetch(f"Vec<{element}, {self.lanes}>", self.each(f"{{}}[l] = {load};"), True)
        return Fetch(element, f"{{}} = {load};", False)

    def store(self, access: Access, value: Value, conditions: list[str | None]) -> None:
        address, operand = self.index(access.address), self.value(value)
        statement = f"*({self.pointer(access, address)}) = {operand};"
        if self.varies(address) or operand.varies:
            statement = self.each(f"if (has_lane(lanes, l)) {statement}" if self.ragged else statement)
        lines = [statement]
        if (first := self.first_lane(address)) is not None:
            word, modulus, rest = self.alignment(access, first)
            if (aligned := math.gcd(modulus, rest)) > 1 or word == 1:
                at = self.pointer(access, first)
                whole = [f"store_vector<{aligned}>({at}, {self.vector(value)}, {self.once});"]
                head = f"if (lanes == EVERY_LANE<{self.lanes}>)"
                lines = block(head, whole) + block("else", lines) if self.ragged else whole
        self.lines += guarded(conditions, lines)
