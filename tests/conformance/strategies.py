"""Draws programs, running each line in eager so that the next one fits.

Only values that must equal eager's bit for bit reach a comparison or any other step, so that a last digit never
decides a result. Sizes are spelled `x.shape[d]`, so that a program also runs on other sizes.
"""

import math
import re
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.conformance.program import FLOATS, NAMESPACE, Input, Program, Step

EXTENTS = (4, 3, 8, 1, 2, 5, 7, 16, 17, 24, 33, 64)
LONG_EXTENTS = (130, 257, 1024, 2051, 4096)
MOST_ELEMENTS, LARGEST_VALUE = 70_000, 200
TYPES = ("half", "bfloat16", "single", "half", "single", "double")


@dataclass(eq=False)
class Var:
    name: str
    tensor: torch.Tensor
    exact: bool

    def __str__(self):
        return self.name

    @property
    def memory(self):
        return self.tensor.untyped_storage().data_ptr()


class Writer:
    def __init__(self, draw, grad):
        self.draw, self.grad, self.program, self.variables = draw, grad, Program(), []
        self.values = dict(NAMESPACE)

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def dim(self, x):
        return self.pick(range(x.tensor.ndim))

    def input(self, shape, dtype=None):
        dtype, order = dtype or FLOATS[self.pick(TYPES)], list(range(len(shape)))
        order = self.draw(st.permutations(order)) if self.pick([False, False, True]) else order
        gap, offset = self.pick([0, 0, 0, 0, 3]), self.pick([0, 0, 0, 1, 4])
        name, grad = f"x{len(self.program.inputs)}", self.grad and dtype.is_floating_point
        self.program.inputs.append(Input(name, dtype, tuple(shape), tuple(order), gap, offset, grad))
        self.values[name] = self.program.inputs[-1].make().detach()
        variable = Var(name, self.values[name], True)
        self.variables += [variable] * dtype.is_floating_point
        return variable

    def line(self, expression, exact, rounds=True):
        """None if the result is empty, too large, or so large in value that half could overflow later."""
        x, name = eval(expression, self.values), f"t{len(self.program.steps)}"
        if not 0 < x.numel() <= MOST_ELEMENTS or (x.is_floating_point() and not x.abs().max() <= LARGEST_VALUE):
            return None
        self.program.steps.append(Step(name, expression, x.dtype, exact, rounds and x.is_floating_point()))
        self.values[name] = x
        self.variables.append(Var(name, x, exact))
        return self.variables[-1]

    def recent(self):
        floats = [x for x in reversed(self.variables) if x.tensor.is_floating_point()]
        return self.pick(floats[:1] * 4 + floats[1:4])

    def partner(self, x):
        """A variable that broadcasts to `x`."""
        shape = x.tensor.shape
        fitting = [
            y
            for y in reversed(self.variables)
            if y.tensor.is_floating_point() and y.tensor.ndim <= len(shape) and y.memory != x.memory
            if all(m in (1, n) for m, n in zip(y.tensor.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self.pick([True, True, False]):
            return self.pick(fitting)
        new = [n if self.pick([True, True, False]) else 1 for n in shape[self.pick([0, 0, 1, 2]) :]]
        y = self.input(new, self.pick([x.tensor.dtype, x.tensor.dtype, None]))
        if new and self.pick([False, False, True]):  # a branch with reductions of its own
            y = self.line(self.pick([f"{y}.softmax({self.dim(y)})", f"{y} - {y}.mean()"]), False) or y
        return y

    def may_bend(self, *variables):
        """At a kink, a last digit decides the gradient."""
        return not self.grad or all(x.exact for x in variables)

    def cast(self, x):
        name = self.pick(TYPES)
        copies = FLOATS[name] != x.tensor.dtype  # spelled out, so that the float64 reference copies too
        self.line(f"{x}.to({name}{', copy=True' * copies})", x.exact, rounds=copies)

    def unary(self, x):
        smooth = ["{}.tanh()", "{}.sigmoid()", "{} * 1.5", "{} + 0.3", "F.silu({})", "F.gelu({})", "({} * 0.1).sin()"]
        smooth += ["2 - {}", "{} / 3", "{}.square()"]
        exact = ["-{}", "{}.clone()"] + ["{}.relu()", "{}.abs()", "{}.clamp(-0.5, 1)"] * self.may_bend(x)
        formula = self.pick(smooth + exact + ["{}.floor()"] * x.exact)
        self.line(formula.format(x), x.exact and formula not in smooth)

    def binary(self, x):
        y = self.partner(x)
        formulas = ["{} + {}", "{} * {}", "{} - {}", "torch.add({}, {}, alpha=2)"]
        formula = self.pick(formulas + ["torch.maximum({}, {})"] * self.may_bend(x, y))
        self.line(formula.format(*self.pick([(x, y), (y, x)])), False)

    def select(self, x):
        y = self.partner(x)
        tested = next((z for z in (x, y) if z.exact), None) or self.input(x.tensor.shape)
        if mask := self.line(f"{tested} {self.pick(['>', '<='])} 0.25", True):
            self.line(
                self.pick([f"torch.where({mask}, {x}, {y})", f"{x} * {mask}", f"{x}.masked_fill({mask}, 2)"]), False
            )

    def view(self, x):
        d, e, shape = self.dim(x), self.dim(x), x.tensor.shape
        before = ":, " * d
        options = [
            f"{x}.transpose({d}, {e})",
            f"{x}.permute({self.draw(st.permutations(range(len(shape))))})",
            f"{x}.flatten({min(d, e)}, {max(d, e)})",
            f"{x}[{before}{self.pick(['1:', ':-1', '::2', '1::3', '-2:', '0', '-1', 'None'])}]",
            f"{x}.unsqueeze({d}).expand(*{x}.shape[:{d}], 3, *{x}.shape[{d}:])",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.chunk(2, {d})[-1]",
            f"{x}.contiguous()",
            *[f"{x}.diagonal({int(shape[e] > 1)}, {d}, {e})"] * (d != e),
            *(f"{x}.unflatten({d}, (-1, {n}))" for n in (2, 3, 8) if shape[d] % n == 0),
        ]
        self.line(self.pick(options), x.exact, rounds=False)

    def reduce(self, x):
        dims = sorted({self.dim(x) for _ in range(self.pick([1, 1, 2, 3]))})
        keep, count = self.pick([True, False]), math.prod(x.tensor.shape[d] for d in dims)
        names = ["sum", "mean", "logsumexp"] + ["var", "std"] * (count > 3) + ["amax", "amin"] * self.may_bend(x)
        name = self.pick(names)
        result = self.line(f"{x}.{name}({dims}, keepdim={keep})", x.exact and name in ("amax", "amin"))
        if result and keep and self.pick([True, False]):
            result = self.line(f"{x} {self.pick('-*')} {result}", False)
        if result and self.pick([False, False, False, True]):
            self.line(f"{result}.mean()", False)

    def normalise(self, x):
        options = [f"{x}.softmax({self.dim(x)})", f"{x}.log_softmax({self.dim(x)})"]
        options += [f"F.layer_norm({x}, {x}.shape[-1:], eps=0.1)", f"F.rms_norm({x}, {x}.shape[-1:], eps=0.1)"]
        options += [f"F.group_norm({x}, 2, eps=0.1)"] * (x.tensor.ndim > 2 and x.tensor.shape[1] % 4 == 0)
        if x.tensor.ndim > 1 and x.tensor.numel() > x.tensor.shape[1]:
            options += [f"F.batch_norm({x}, None, None, training=True, eps=0.1)"]
        self.line(self.pick(options), False)

    def count(self, x):
        x, d = x if x.exact else self.input(x.tensor.shape), self.dim(x)
        options = [
            f"{x}.argmax({d})",
            f"{x}.min({d}).indices",
            f"({x} > 0).sum({d})",
            f"({x} > 1).any({d})",
            f"{x}.int()",
        ]
        if (result := self.line(self.pick(options), True)) and self.pick([True, False]):
            self.line(f"({result} % 7).to({self.pick(TYPES)})", True)

    def move(self, x):
        d = self.dim(x)
        pad = [self.pick([0, 1, 3, -1][: 3 + (n > 2)]) for n in x.tensor.shape[::-1][:2] for _ in "lr"]
        options = [
            f"F.pad({x}, {pad}, value=0.5)",
            f"{x}.flip({d})",
            f"{x}.roll(2, {d})",
            f"torch.stack([{x}, -{x}], {d})",
        ]
        options += [f"{x}.repeat({[1 + (e == d) for e in range(x.tensor.ndim)]})"] + [f"{x}.tril(1)"] * (
            x.tensor.ndim > 1
        )
        if x.tensor.ndim in (3, 4) and min(x.tensor.shape[-2:]) > 2:
            options += [f"F.pad({x}, (2, 1, 0, 2), 'reflect')"]
        self.line(self.pick(options), x.exact)

    def pool(self, x):
        if x.tensor.ndim not in (3, 4) or min(x.tensor.shape[-2:]) < 2:
            return self.reduce(x)
        window = self.pick(["2", "3, 2, 1", "3, 1, 1", "2, ceil_mode=True"])
        name = self.pick(["avg"] + ["max"] * self.may_bend(x))
        self.line(f"F.{name}_pool2d({x}, {window})", x.exact and name == "max")

    def cat(self, x):
        d = self.dim(x)
        y = self.input([self.pick(EXTENTS[:6]) if e == d else n for e, n in enumerate(x.tensor.shape)])
        self.line(f"torch.cat([{self.pick([f'{x}, {y}', f'{y}, {x}', f'{x}, {y}, {x}'])}], {d})", x.exact)

    def gather(self, x):
        d, picks = self.dim(x), self.pick(EXTENTS[:6])
        if self.pick([True, False]):
            index = self.input([picks if e == d else n for e, n in enumerate(x.tensor.shape)], torch.int64)
            formula = self.pick(["{}.gather({}, {})", "{}.gather({}, {})", "{}.scatter({}, {}, 0.5)"])
            found = [f"{x}.argmax({d}, keepdim=True)"] * x.exact
            self.line(formula.format(x, d, self.pick([f"{index} % {x}.shape[{d}]", *found])), x.exact)
        else:
            index = f"{self.input([picks], torch.int64)} % {x}.shape[{d}]"
            self.line(self.pick([f"{x}.index_select({d}, {index})", f"{x}[{':, ' * d}{index} - 1]"]), x.exact)

    def update(self, x):
        """Autograd forbids writing a leaf or a saved tensor, and eager one that overlaps itself."""
        if (self.grad or 0 in x.tensor.stride()) and not (x := self.line(f"{x}.clone()", x.exact)):
            return
        part = self.line(f"{x}[{':, ' * self.dim(x)}{self.pick(['0', '::2', '-2:'])}]", x.exact, rounds=False)
        target = self.pick([x, part or x])
        formulas = ["{}.add_({})", "{}.copy_({})", "{}.mul_(0.5)", "{}.zero_()"]
        formula = self.pick(formulas + ["{}.index_fill_(0, {})"] * (target.tensor.ndim > 0))
        other = self.partner(target)
        if max(y.tensor.abs().max() for y in (x, other)) <= LARGEST_VALUE / 2:
            other = f"{self.input([2], torch.int64)} % {target}.shape[0], 2" if "index" in formula else other
            self.line(formula.format(target, other), False)
            for y in self.variables:
                y.exact &= y.memory != x.memory


ON_ANY_RANK = ["binary", "binary", "unary", "unary", "cast", "cast", "select"]
KINDS = [
    *ON_ANY_RANK,
    "view",
    "view",
    "view",
    "reduce",
    "reduce",
    "normalise",
    "count",
    "move",
    "pool",
    "cat",
    "gather",
    "update",
]


@st.composite
def programs(draw):
    writer = Writer(draw, grad=draw(st.sampled_from([False, False, False, True])))
    pick, program = writer.pick, writer.program
    shape = [pick(EXTENTS) for _ in range(pick([2, 3, 1, 2, 4]))]
    if pick([False, True]):
        shape[pick(range(len(shape)))] = pick(LONG_EXTENTS)
    while math.prod(shape) > MOST_ELEMENTS:
        d = max((d for d in range(len(shape)) if shape[d] > 1), key=lambda d: (shape[d] < 100, shape[d]))
        shape[d] //= 2
    writer.input(shape)
    for _ in range(pick([5, 4, 6, 8, 12, 3, 2])):
        x = writer.recent()
        getattr(writer, pick(KINDS if x.tensor.ndim else ON_ANY_RANK))(x)
    # So that even a program of views has work to fuse.
    writer.line(f"{writer.recent()} * 0.5", False) or writer.line("x0.tanh()", False)
    names = [step.name for step in program.steps]
    read = set(re.findall(r"t\d+", " ".join(step.expression for step in program.steps)))
    also = [pick(names) for _ in range(pick([0, 0, 1, 2]))]
    program.outputs = [name for name in names if name not in read or name in also]
    program.dynamic = pick([False] * 5 + [True])
    program.options = pick([{}, {}, {}, {"casts": "exact"}, {"math": "native"}])
    return program
