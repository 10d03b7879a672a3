"""Symbolic sizes and indices against plain integers."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_gpu.operators.shapes import reshaped
from onnx_gpu.operators.slices import slice_axes
from onnx_gpu.operators.windows import WindowAttributes, sliding_window
from onnx_gpu.providers.cuda.sizes.bounds import is_nonnegative
from onnx_gpu.providers.cuda.sizes.compiled import compile_conditions
from onnx_gpu.providers.cuda.sizes.dim import Guards
from onnx_gpu.providers.cuda.sizes.division import Division, Quotient, divide, ravel, recombine, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Variable, plain
from tests.properties.settings import examples


def evaluate(index, symbols, variables):
    def atom_value(atom):
        if isinstance(atom, Division):
            parts = divmod(evaluate(atom.dividend, symbols, variables), evaluate(atom.divisor, symbols, variables))
            return parts[0] if isinstance(atom, Quotient) else parts[1]
        return variables[atom] if isinstance(atom, Variable) else atom.evaluate(symbols)

    index = plain(index)
    return index if isinstance(index, int) else index.replace_atoms(atom_value)


@pytest.mark.slow
@examples(150)
@given(st.randoms(use_true_random=True))
def test_simplification_keeps_the_value_and_proofs_are_true(random):
    guards = Guards()
    a, b = (guards.new_symbol(position, 3).polynomial for position in range(2))
    sizes = [2, 3, 4, 8, a, b, 2 * a, a * b, a + 1, a + b]
    variables = [Variable(random.choice(sizes)) for _ in range(3)]
    points = []
    for symbols in itertools.product([1, 2, 5], repeat=2):
        extents = [evaluate(variable.extent, symbols, {}) for variable in variables]
        for pick in (lambda n: 0, lambda n: n - 1, random.randrange):
            points.append((symbols, dict(zip(variables, map(pick, extents), strict=True))))

    def values(index):
        return [evaluate(index, *point) for point in points]

    pool = [variable.as_index() for variable in variables]
    for _ in range(5):
        total = sum(random.choice(pool) * random.choice([1, 1, -1, *sizes]) for _ in range(2)) + random.randint(-2, 3)
        divisor = random.choice(sizes)
        quotient, rest = divide(total, divisor)
        assert list(zip(values(quotient), values(rest), strict=True)) == list(
            map(divmod, values(total), values(divisor))
        )
        assert values(recombine(quotient * divisor + rest)) == values(total)
        for index in total, quotient, rest - 1, divisor - 1 - total:
            assert not is_nonnegative(index) or min(values(index)) >= 0
        pool += [quotient, rest]


def test_reshaping_contiguous_data_leaves_no_division():
    guards = Guards()
    batch, length = guards.new_symbol(0, 2), guards.new_symbol(1, 7)
    position = 4 * Variable(plain(batch * (length + 3) * 96)).as_index() + 3
    for shape in (batch, length + 3, 384), (batch * (length + 3), 12, 32), (batch, 1, (length + 3) * 384):
        assert ravel(unravel(position, shape), shape) == position


GEOMETRIES = {
    "slice": lambda n, m: [size for axis in slice_axes([n], [-m], [9], None, [2]) for size in axis],
    "backward slice": lambda n, m: [size for axis in slice_axes([n], [m], [-7], None, [-1]) for size in axis],
    "reshape": lambda n, m: reshaped([n, 6], [m, -1], 0),
    "same padding": lambda n, m: sliding_window([n + m], WindowAttributes("SAME_LOWER", [4], strides=[3])).pads_before,
    "ceil mode": lambda n, m: sliding_window([n * m], WindowAttributes("NOTSET", [3], [1, 1], [2], ceil_mode=1)).output,
}


@pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)
def test_wherever_its_guards_hold_a_symbolic_result_equals_the_plain_one(geometry):
    runs, reused = list(itertools.product(range(1, 13), range(1, 5))), 0
    for example in runs:
        guards = Guards()
        try:
            symbolic = geometry(*(guards.new_symbol(position, size) for position, size in enumerate(example)))
        except ValueError:
            continue
        assert compile_conditions(guards.facts)(example)
        for sizes in filter(compile_conditions(guards.facts), runs):
            assert [evaluate(size, sizes, {}) for size in symbolic] == list(geometry(*sizes))
            reused += sizes != example
    assert reused > len(runs)


def test_taking_the_value_of_a_size_pins_it():
    guards = Guards()
    assert int(guards.new_symbol(0, 5) * 2) == 10
    assert [size for size in range(9) if compile_conditions(guards.facts)([size])] == [5]
