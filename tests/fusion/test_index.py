"""Index arithmetic simplifies without changing any value: each formula is also computed on every point."""

import itertools
import math
import operator

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from fxpasses.fusion.index import ZERO, Axis, Poly, Symbol, flatten, unflatten

N = Symbol("n", sympy.Symbol("n"), 5)
AXES = [Axis(Poly.of(4)), Axis(Poly.of(6)), Axis(Poly.of(N))]
A, B, C = map(Poly.of, AXES)
POINTS = [
    {N: n, **dict(zip(AXES, point, strict=True))}
    for n in (1, 2, 5)
    for point in itertools.product(range(4), range(6), range(n))
]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def values(poly):
    return [poly.evaluate(point.__getitem__) for point in POINTS]


def leaf(poly):
    return poly, values(poly)


def combine(op, x, y):
    return op(x[0], y[0]), list(map(op, x[1], y[1]))


sizes = st.sampled_from([leaf(Poly.of(n) * scale) for n in (1, 2, 3, 4, 6, 12) for scale in (1, Poly.of(N))])
formulas = st.recursive(
    st.sampled_from([A, B, C, *map(Poly.of, (1, 5, -3, N))]).map(leaf),
    lambda inner: (
        st.builds(combine, st.sampled_from([operator.add, operator.sub]), inner, inner)
        | st.builds(combine, st.sampled_from([operator.mul, operator.floordiv, operator.mod]), inner, sizes)
    ),
    max_leaves=6,
)


@seeded
@given(formulas)
def test_simplifying_keeps_values_and_what_it_proves_is_true(formula):
    poly, expected = formula
    assert values(poly) == expected
    if poly.is_nonnegative:
        assert min(expected) >= 0
    if poly.upper_bound is not None:
        assert all(map(operator.le, expected, values(poly.upper_bound)))
    if poly.multiple_of(2):
        assert not any(value % 2 for value in expected)


@seeded
@given(formulas)
def test_splitting_an_axis_keeps_values(formula):
    outer, inner = Axis(Poly.of(2)), Axis(Poly.of(3))
    split = formula[0].substitute({AXES[1]: Poly.of(outer) * 3 + Poly.of(inner)})
    points = [{**point, outer: point[AXES[1]] // 3, inner: point[AXES[1]] % 3} for point in POINTS]
    assert [split.evaluate(point.__getitem__) for point in points] == formula[1]


@seeded
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_a_reshape_that_is_undone_leaves_no_division(extents):
    shape = list(map(Poly.of, extents))
    index = tuple(ZERO if n == 1 else Poly.of(Axis(n)) for n in shape)
    assert unflatten(flatten(index, shape), shape) == index
    flat = ZERO if math.prod(extents) == 1 else Poly.of(Axis(Poly.of(math.prod(extents))))
    assert flatten(unflatten(flat, shape), shape) == flat


def test_run_time_sizes_cancel_too():
    shape = [axis.extent for axis in AXES]
    assert unflatten(flatten([A, B, C], shape), shape) == (A, B, C)
