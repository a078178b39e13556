"""A derivative of a trace is right or refused."""

import numpy as np
import pytest

from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.differentiation import along, gradient, jacobian
from symlmg.codegen.ir.routine import Routine
from symlmg.fields.staging import staged, subroutine
from symlmg.fields.trace import TRACE, vector
from symlmg.fields.tracing.nodes import TraceError

each_derivative = pytest.mark.parametrize(
    "derivative",
    [gradient, jacobian, lambda output, x: along([output], x, np.ones(len(x)))],
    ids=["gradient", "jacobian", "along"],
)


def through_a_buffer(x):
    held = TRACE.buffer(2)
    held[:] = x
    return held[0] * held[1]


@subroutine
def through_a_call(x):
    return x[0] * x[1]


@staged
def through_a_branch(x):
    y = x[0]
    if x[1] > 0:
        y = 2 * y
    return y


@staged
def through_a_loop(x):
    y = x[0]
    for _ in TRACE.range(3):
        y = y * y
    return y


def through_an_iteration(x):
    return TRACE.iterate("i", 3, (x,), lambda y: ((y * y,), False))[0][0]


def through_a_large_product(x):
    return TRACE.matmul(np.full((30, 30), 0.5), np.outer(np.tile(x, 15), np.tile(x, 15)))[0, 0]


@each_derivative
@pytest.mark.parametrize(
    "function",
    [through_a_buffer, through_a_call, through_a_branch, through_a_loop, through_an_iteration, through_a_large_product],
)
def test_hidden_dependences_are_refused(derivative, function):
    routine = Routine("f")
    x = routine.array("x", 2)
    with routine.graph.tracing(), pytest.raises(TraceError, match="derivative"):
        derivative(function(x) + x[0], x)


@each_derivative
def test_a_second_read_of_an_input_is_refused_and_other_memory_is_not(derivative):
    with Routine("f").graph.tracing():
        held, other = TRACE.buffer(3), TRACE.buffer(1)
        x = np.asarray(held[:2])
        other[0] = 1
        assert np.ravel(derivative(x[0] * held[2] * other[0], x))[0] != 0
        with pytest.raises(TraceError, match="memory"):
            derivative(held[0] * held[1], x)


@each_derivative
def test_inputs_that_arithmetic_could_pass_by_are_refused(derivative):
    a, b = Routine("f").array("x", 2)
    for inputs in ([-a, b], [2 * a, b], [a, a], [1.0, b]):
        with pytest.raises(TraceError):
            derivative(inputs[0] * inputs[1] / 2, vector(inputs))


def test_a_number_may_come_in_an_array():
    routine = Routine("f")
    x = routine.array("x", 2)
    slope = gradient(np.array(x[0] * x[0] * x[1], dtype=object), x)
    assert Runner(routine.returns(out=slope))(np.array([[3.0, 5.0]])).tolist() == [[30, 9]]
