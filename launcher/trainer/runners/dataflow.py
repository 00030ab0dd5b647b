"""Reading a jaxpr: which inputs reach each operation, and how much arithmetic it does."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

# A set of a jaxpr's inputs, with one bit for each.
Sources = int


def union(sets: Iterable[Sources]) -> Sources:
    return functools.reduce(operator.or_, sets, 0)


class Operation(NamedTuple):
    equation: Any
    sources: Sources  # that reach any of its operands
    # The equation that has its place in the user's code. A jitted function is traced only once,
    # so the equations within it may bear another caller's.
    call: Any


class Dataflow:
    """Follows a jaxpr's inputs through it, into calls and loops too. It may name too many."""

    def __init__(self, jaxpr: Any) -> None:
        self.operations: list[Operation] = []
        self._call: Any = None
        self.outputs = self._follow(jaxpr, [1 << n for n in range(len(jaxpr.invars))])

    def _follow(self, jaxpr: Any, inputs: Sequence[Sources]) -> list[Sources]:
        def read(atom: Any) -> Sources:
            return 0 if hasattr(atom, "val") else known.get(atom, 0)

        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for equation in jaxpr.eqns:
            results = self._results(equation, [*map(read, equation.invars)])
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _results(self, equation: Any, operands: list[Sources]) -> list[Sources]:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        everything, count = union(operands), len(equation.outvars)
        if not inner:
            self.operations.append(Operation(equation, everything, self._call or equation))
            return [everything] * count
        if name == "scan":
            return self._scan(equation, inner[0], operands)
        (body, *others), outer = inner, self._call
        if not others and (len(body.invars), len(body.outvars)) == (len(operands), count):
            self._call = outer or (equation if name == "jit" else None)
            results, self._call = self._follow(body, operands), outer
            return results
        for each in inner:
            self._follow(each, [everything] * len(each.invars))
        return [everything] * count

    def _scan(self, equation: Any, body: Any, operands: list[Sources]) -> list[Sources]:
        first, carried = scan_counts(equation.params, operands)
        recorded = len(self.operations)
        while True:
            results, before = self._follow(body, operands), list(operands)
            for index in range(carried):
                operands[first + index] |= results[index]
            if operands == before:
                return results
            del self.operations[recorded:]


def scan_counts(params: Any, inputs: Sequence[Any]) -> tuple[int, int]:
    """How many of a scan's inputs are shared by its iterations, and how many are carried."""
    if "num_consts" in params:  # in older versions of JAX
        return params["num_consts"], params["num_carry"]
    shared, carried, _ = params["ft_in"].update(inputs).unpack()
    return len(list(shared)), len(list(carried))


def count_flops(jaxpr: Any) -> int:
    """An analytic count of a jaxpr's arithmetic, from its products and convolutions.

    The compiler's own count takes the body of a scan once, and includes what is recomputed.
    """
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * terms * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * terms * equation.outvars[0].aval.size
    # Of a conditional's branches, the costliest counts.
    inner = max(map(count_flops, jaxprs_in_params(params)), default=0)
    return inner * params["length"] if name == "scan" else inner
