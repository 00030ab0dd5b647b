"""Walking a jaxpr: calls are inlined, scans unrolled, and constants worked out on the host."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from launcher.config.targets import is_users_code
from launcher.errors import InputError
from launcher.trainer.onnx import arithmetic, indexing, products
from launcher.trainer.onnx.builder import Builder, Unsupported, constant
from launcher.trainer.onnx.graph import Node, Value
from launcher.trainer.runners.dataflow import scan_counts
from launcher.trainer.runners.skeleton import is_key

MAX_NODES = 500_000
# A larger constant is left to the graph to compute, so that the file stays small.
MAX_FOLDED_ELEMENTS = 4096

RULES = arithmetic.RULES | indexing.RULES | products.RULES
# For constants, their rules need only NumPy, which unlike JAX compiles nothing.
SELF_FOLDING = ("broadcast_in_dim", "convert_element_type", "iota", "reshape", "transpose")
# By the parameter that holds the jaxpr which they call.
CALLS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
FUSED_FROM = (f"{Path(jax.__file__).parent}/", f"{Path(__file__).parent}/")
# Their rules only compute the true gradient more carefully. Any other may be meant to differ.
TRUE_GRADIENTS = (
    *(f"/jax/_src/{folder}/" for folder in ("lax", "nn", "numpy", "ops", "scipy")),
    "/optax/losses/",
)
# Functions that are fused into one node.
ELEMENTWISE = {"relu": "Relu", "softplus": "Softplus"}
OVER_AN_AXIS = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}


@dataclass(frozen=True)
class Context:
    part: str
    scope: str = ""
    library_call: Any = None  # the equation by which the user's code entered a library


class Lowering:
    def __init__(self, is_training: bool) -> None:
        self.builder = Builder(is_training)
        self._refused: set[Value] = set()

    def call(self, part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Like `function(*arguments)`, with a `Value` in the place of each array."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        traced = jax.jit(function).trace(*shapes)
        results = self._run(traced.jaxpr, jax.tree.leaves(arguments), Context(part))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    def _run(self, called: Any, inputs: Sequence[Value], context: Context) -> list[Value]:
        def read(atom: Any) -> Value:
            return constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

        jaxpr = getattr(called, "jaxpr", called)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, content in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
            blank = Value(variable.aval.shape, variable.aval.dtype)
            known[variable] = blank if is_key(blank) else constant(content, blank.dtype)
        for equation in jaxpr.eqns:
            inner = replace(context, scope=f"{context.scope}/{equation.source_info.name_stack}")
            results = self._lower(equation, [*map(read, equation.invars)], inner)
            known.update(zip(equation.outvars, results, strict=True))
        if len(self.builder.nodes) > MAX_NODES:
            raise InputError(
                f"task: {context.part} unrolls to more than {MAX_NODES:,} ONNX nodes; shorten "
                "its scans"
            )
        return [*map(read, jaxpr.outvars)]

    def _lower(self, equation: Any, inputs: list[Value], context: Context) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return self._inline(equation, inputs, context)
        if name == "scan":
            return self._unroll(equation, inputs, context)
        if name == "cond" and inputs[0].constant is not None:
            return self._run(params["branches"][int(inputs[0].constant)], inputs[1:], context)
        if not self._refused.isdisjoint(inputs):
            return self._refuse(equation, inputs, None)
        if all(not variable.aval.size for variable in equation.outvars):
            return [constant(np.zeros(x.aval.shape, x.aval.dtype)) for x in equation.outvars]
        if _is_foldable(equation, inputs):
            return _fold(equation, inputs)
        try:
            if name not in RULES:
                raise Unsupported("")
            # Ever more primitives take a requested accuracy, which ONNX cannot express.
            params = {key: value for key, value in params.items() if key != "accuracy"}
            result = RULES[name](self._builder_in(context), *inputs, **params)
        except Unsupported as unsupported:
            subject = f"{name} {unsupported}".strip()
            subject += source_line(context.library_call or equation)
            problem = (
                f"task: JAX's {subject} has no form in PopART's ONNX; write it with other "
                "operations, or do it in augment() or score()"
            )
            return self._refuse(equation, inputs, problem)
        return result if isinstance(result, list) else [result]

    def _inline(self, equation: Any, inputs: list[Value], context: Context) -> list[Value]:
        called = equation.params[CALLS[equation.primitive.name]]
        jaxpr = getattr(called, "jaxpr", called)
        name, file = jaxpr.debug_info.func_name, jaxpr.debug_info.func_filename or ""
        is_own, kind = is_users_code(file), equation.primitive.name.removesuffix("_call")
        is_known = file.startswith(FUSED_FROM)
        if is_known and (result := _fused(self._builder_in(context), name, jaxpr, inputs)):
            return [result]
        entry = None if is_own else context.library_call or equation
        results = self._run(called, inputs, replace(context, library_call=entry))
        if not kind.startswith("custom_") or any(part in file for part in TRUE_GRADIENTS):
            return results
        problem = (
            f"task: {name}{source_line(entry or equation)} has a {kind} gradient, which PopART "
            "cannot follow; write it with jax.lax.stop_gradient"
        )
        copies = [Value(result.shape, result.dtype) for result in results]
        self.builder.nodes += [
            Node("Identity", (result,), copy, {}, context.part, context.scope, None, problem)
            for result, copy in zip(results, copies, strict=True)
        ]
        return copies

    def _unroll(self, equation: Any, inputs: list[Value], context: Context) -> list[Value]:
        """Unroll a scan, since PopART's own loops have no gradient."""
        params = equation.params
        first, carried = scan_counts(params, inputs)
        shared, carry = inputs[:first], inputs[first : first + carried]
        turns, outputs = range(params["length"]), {}
        for turn in reversed(turns) if params["reverse"] else turns:
            rows = [self._row(equation, x, turn, context) for x in inputs[first + carried :]]
            results = self._run(params["jaxpr"], [*shared, *carry, *rows], context)
            carry, outputs[turn] = results[:carried], results[carried:]
        columns = zip(*(outputs[turn] for turn in turns), strict=True)
        return [*carry, *(self._stack(equation, column, context) for column in columns)]

    def _row(self, scan: Any, x: Value, turn: int, context: Context) -> Value:
        if is_key(x):
            return self._refuse_keys(scan, [x], x.shape[1:])
        if x.constant is not None:
            return constant(x.constant[turn])
        return self._builder_in(context).row(x, turn, 0)

    def _stack(self, scan: Any, rows: Sequence[Value], context: Context) -> Value:
        if is_key(rows[0]):
            return self._refuse_keys(scan, rows, (len(rows), *rows[0].shape))
        return self._builder_in(context).stack(rows, 0)

    def _refuse_keys(self, scan: Any, keys: Sequence[Value], shape: tuple[int, ...]) -> Value:
        """A scan over NNX's layers passes their keys along, even if nothing is drawn from them."""
        problem = (
            f"task: the scan{source_line(scan)} draws from random keys, which have no form in "
            "PopART's ONNX; draw in augment(), or use the dropout argument"
        )
        self._refused.add(result := Value(shape, keys[0].dtype))
        self.builder.nodes.append(Node("scan", tuple(keys), result, problem=problem))
        return result

    def _refuse(self, equation: Any, inputs: list[Value], problem: str | None) -> list[Value]:
        """Record a problem on a node. It is raised only if an output turns out to need it."""
        results = [Value(each.aval.shape, each.aval.dtype) for each in equation.outvars]
        self._refused.update(results)
        name = equation.primitive.name
        self.builder.nodes += [Node(name, tuple(inputs), x, problem=problem) for x in results]
        return results

    def _builder_in(self, context: Context) -> Builder:
        self.builder.part, self.builder.scope = context.part, context.scope
        return self.builder


def _is_foldable(equation: Any, inputs: Sequence[Value]) -> bool:
    name = equation.primitive.name
    if name in SELF_FOLDING or name.startswith("random") or equation.effects:
        return False
    is_small = all(math.prod(x.aval.shape) <= MAX_FOLDED_ELEMENTS for x in equation.outvars)
    return all(x.constant is not None for x in inputs) and (is_small or name not in RULES)


def _fold(equation: Any, inputs: Sequence[Value]) -> list[Value]:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        results = equation.primitive.bind(*(x.constant for x in inputs), **equation.params)
    return [*map(constant, results if equation.primitive.multiple_results else [results])]


def source_line(equation: Any) -> str:
    """The innermost line of the user's code, or else of a built-in task's."""
    frames = traceback.frames if (traceback := equation.source_info.traceback) else []
    own = [frame for frame in frames if is_users_code(frame.file_name)]
    own += [frame for frame in frames if "/launcher/tasks/" in frame.file_name]
    return f" ({own[0].file_name}, line {own[0].line_num})" if own else ""


@jax.jit
def device_dropout(x: jax.Array, rate: float) -> jax.Array:
    """Stands for ONNX's Dropout, whose masks the device draws. It is only ever traced."""
    return x


def _fused(b: Builder, name: str, jaxpr: Any, inputs: Sequence[Value]) -> Value | None:
    """One node for a whole function, in place of its primitives, if ONNX has an operator for it.

    That keeps fewer activations, and at 0 it gives relu and softplus the gradients that JAX does.
    """
    if name == "device_dropout":
        x, rate = inputs
        assert rate.constant is not None
        return b.add("Dropout", [x], Value(x.shape, x.dtype), ratio=float(rate.constant))
    if len(inputs) != 1 or not (x := inputs[0]).is_float:
        return None
    if name in ELEMENTWISE:
        return b.each(ELEMENTWISE[name], x)
    # In this opset a softmax covers all axes from the given one on, so only the last will do.
    if name in OVER_AN_AXIS and [*_summed_axes(jaxpr)] == [(x.rank - 1,)]:
        return b.add(OVER_AN_AXIS[name], [x], Value(x.shape, x.dtype), axis=x.rank - 1)
    return None


def _summed_axes(jaxpr: Any) -> Iterator[tuple[int, ...]]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "reduce_sum":
            yield equation.params["axes"]
        for inner in jaxprs_in_params(equation.params):
            yield from _summed_axes(inner)
