"""Each rule, against JAX: the values in onnxruntime, and the gradients by onnx-ad."""

import functools
from pathlib import Path

import conformance
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest
from jax import lax

from launcher.trainer.checkpoints.weight_files import read_weights
from launcher.trainer.onnx.graph import Graph, Node, Value, save
from launcher.trainer.onnx.lowering import Lowering
from tests.helpers import oracle
from tests.trainer.runners.ipu.common import outputs_and_gradients

RNG = np.random.default_rng(0)
W = RNG.uniform(-0.9, 0.9, (3, 4, 6)).astype(np.float32)
IDS = np.array([[2, 0, 3], [1, 1, 0], [3, 2, 2]], np.int32)


def scanned(w, ids, reverse):
    def turn(carry, row):
        return jnp.tanh(carry * row[0]) + row[1], carry.sum(0)

    return lax.scan(turn, jnp.ones((4, 6)), (w, jnp.arange(3.0)), reverse=reverse)


# Each gives several arrays from the weight and the ids, which saves on sessions.
FAMILIES = {
    "elementwise": lambda w, ids: [
        *(f(w) for f in (jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh)),
        *(f(w) for f in (jnp.cosh, jnp.arcsinh, jnp.arctanh, jnp.expm1, jnp.log1p, jnp.exp2)),
        *(f(3 * w) for f in (jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, lax.erfc)),
        *(w**3, (w + 2) ** -2, w**0, (w + 1) ** 1.5, lax.rsqrt(w + 1), jnp.arccosh(w + 2)),
        *(jnp.clip(w, -0.3, 0.4), lax.clamp(-0.3, w, 0.4), w % 0.37, w * lax.stop_gradient(w)),
    ],
    "near zero": lambda w, ids: [
        *(1e8 * jnp.expm1(1e-8 * w), 1e8 * jnp.log1p(1e-8 * w), jnp.log1p(50 * w * w)),
        *(jnp.log(lax.erfc(4 + 2 * w)) / 30, lax.erfc(2 + w)),
    ],
    "activations": lambda w, ids: [
        *(f(w * (w > -0.3)) for f in (jax.nn.relu, jax.nn.softplus, jax.nn.mish, jax.nn.gelu)),
        *(f(w) for f in (jax.nn.elu, jax.nn.silu, jax.nn.leaky_relu, jax.nn.log_sigmoid)),
        *(jax.jit(jax.nn.softmax)(w), jax.nn.softmax(w, 1), jax.nn.log_softmax(w)),
        *(jax.nn.log_softmax(w, 0), jax.nn.logsumexp(w, (0, 2)), jax.nn.standardize(w)),
    ],
    "integers and booleans": lambda w, ids: [
        *((ids - 2) // 2, (ids - 2) % 3, jnp.maximum(ids, 2), abs(1 - ids), ids.cumsum(1)),
        *((ids >= 2) ^ (ids != 3), (ids <= 1).any(0), (ids > 0).all(1), (ids > 1).argmax(1)),
        *(jnp.where(ids > 1, ids < 3, ids == 0), lax.select_n(ids[0] % 3, *w[:, 0, :3])),
        *(w.argmax(1), w.argmin(2), jnp.isfinite(1 / ids), jnp.tril(w), jnp.pad(ids, 1)),
        *((70 * ids).astype(jnp.uint8).max(1), w[(ids % 3).astype(jnp.int16)]),
        *(jnp.where(ids > 1, *ids.astype(jnp.int16)[:2]), ids.astype(jnp.uint8) * 99),
        jnp.pad(ids + 2**24, [(0, 1), (2, 0)], constant_values=2**24) - 2**24,
    ],
    "reductions and shapes": lambda w, ids: [
        *(w.max(1), w.min((0, 2)), w.prod(0), w.var(), w.cumsum(2), lax.cumsum(w, 1, True)),
        *(w[::2, ::-1, 1:5:3], w.T, lax.reshape(w, (12, 6), (2, 0, 1)), jnp.tile(w, (2, 1, 2))),
        *(*jnp.split(w, [1, 4], 2), *jnp.unstack(w, axis=1), jnp.stack([w, 2 * w], 2)),
        *(lax.pad(w, 0.5, [(1, 0, 0), (-1, 2, 0), (0, -2, 0)]), jnp.roll(w, 2, 2)),
        *(jnp.broadcast_to(w[:, :1], (2, 3, 5, 6)), jnp.concatenate([w[:0], w, w[:1]])),
    ],
    "lookups": lambda w, ids: [
        *(w[ids - 1], w[:, ids], w[ids % 3, :, ids], w[:, ids[0], 1:3], w[ids[0, 0]]),
        jnp.take_along_axis(w, ids[:, :, None], 1),
        jnp.take(w, ids + 1, 1, fill_value=7),
        optax.softmax_cross_entropy_with_integer_labels(w[:, :3], ids),
        jax.vmap(lambda x, n: lax.dynamic_slice(x, n[:2], (2, 3)))(w, ids),
        lax.dynamic_slice(w, ids[0], (2, 4, 2)),
        lax.dynamic_update_slice(w, 2 * w[:2, :2, :3], ids[0]),
    ],
    # onnx-ad has no gradient for a grouped kernel, and a wrong one under uneven padding.
    "products": lambda w, ids: [
        *(jnp.einsum("abc,adc->dab", w, w), jnp.einsum("abc,abd->cd", w, w), w[0, 0] @ w[1, 1]),
        *(jnp.einsum("abc,dbe->baed", w, w), w @ w[0, 0], jnp.einsum("a,b->ab", w[0, 0], w[0, 1])),
        lax.conv_general_dilated(
            w[..., None], w[:2, :2, :1, None].repeat(2, 3), (2, 1), [(1, 1), (2, 2)], None, (2, 1),
            ("NHWC", "HWIO", "NHWC"),
        ),
        lax.conv_general_dilated(w, W[:2, :2, :3], (1,), "SAME", feature_group_count=2),
        lax.stop_gradient(lax.conv_general_dilated(w, w[:2, :, :3], (2,), [(0, 3)])),
        *(eqx.nn.MaxPool2d(2, 2, 1)(w), eqx.nn.AvgPool2d((2, 3), 1)(w)),
    ],
    "control": lambda w, ids: [
        *(*scanned(w, ids, False), *scanned(w, ids, True), jax.checkpoint(jnp.sin)(w)),
        lax.fori_loop(0, 3, lambda n, x: x * w[n], jnp.ones((4, 6))),
        lax.cond(jnp.arange(3).sum() > 2, jnp.cos, jnp.sort, w),
        (jnp.sort(w), w)[1],
    ],
}  # fmt: skip


def with_loss(family, w, ids):
    results = [x.astype(jnp.float32) for x in FAMILIES[family](w, ids)]
    weighted = (x * np.cos(np.arange(x.size)).reshape(x.shape) for x in results)
    return {"loss": sum(x.sum() for x in weighted), **{f"r{n}": x for n, x in enumerate(results)}}


def lowered(function):
    lowering, w, ids = Lowering(True), Value(W.shape, W.dtype), Value(IDS.shape, IDS.dtype)
    results = lowering.call("part", function, w, ids)
    outputs = {name: Value(x.shape, x.dtype) for name, x in results.items()}
    copies = [Node("Identity", (results[name],), x) for name, x in outputs.items()]
    return Graph(lowering.builder.nodes + copies, {"ids": ids}, {"w": w}, outputs).pruned()


@functools.cache
def model_of(family):
    graph = lowered(functools.partial(with_loss, family))
    assert not list(graph.problems())
    save(graph, {"w": W}, Path("model.onnx"))
    return onnx.load("model.onnx")


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_equal_jaxs(family):
    def loss_and_all(w):
        results = with_loss(family, w, jnp.asarray(IDS))
        return results["loss"], results

    model = model_of(family)
    feeds = {each.name: IDS for each in model.graph.input}
    found, gradients = outputs_and_gradients(model, feeds, "loss")
    gradient, expected = jax.jit(jax.grad(loss_and_all, has_aux=True))(W)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-5, 1e-5, err_msg=name, strict=True)
    np.testing.assert_allclose(gradients["w"], gradient, 1e-5, 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_popart_has_every_operator_that_a_rule_uses(family):
    conformance.check_graph(oracle("popart_api.json"), model_of(family))
    conformance.check_gradients(oracle("popart_api.json"), model_of(family), "loss")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda w, ids: jnp.argsort(w), "JAX's sort ("),
        (lambda w, ids: w.at[ids].add(1), "JAX's scatter-add ("),
        (lambda w, ids: ids & 1, "JAX's and on int32 ("),
        (lambda w, ids: ids.astype(jnp.uint32).max(), "JAX's reduce_max on uint32 ("),
        (lambda w, ids: w.astype(jnp.bfloat16) * 2, "convert_element_type on bfloat16"),
        (lambda w, ids: lax.while_loop(lambda x: x.sum() < 9, jnp.exp, w), "JAX's while ("),
        (lambda w, ids: w * jax.random.normal(jax.random.key(0), w.shape), "JAX's random_seed ("),
    ],
)
def test_what_has_no_form_is_named_once_with_its_line(function, words):
    (problem,) = set(lowered(lambda w, ids: {"y": function(w, ids)}).problems())
    assert words in problem
    assert f"{__file__}, line {function.__code__.co_firstlineno})" in problem


@pytest.mark.parametrize(
    "function",
    [jax.custom_gradient(lambda x: (x, lambda g: -g)), lambda x: optax.scale_gradient(x, -1)],
)
def test_a_gradient_that_a_library_changes_is_not_dropped_in_silence(function):
    nodes = lowered(lambda w, ids: {"y": function(w)}).nodes
    (problem,) = [node.gradient_problem for node in nodes if node.gradient_problem]
    assert "gradient, which PopART cannot follow" in problem
    assert __file__ in problem


def test_large_weights_go_beside_the_model(monkeypatch):
    monkeypatch.setattr("launcher.trainer.onnx.graph.MAX_INLINE_BYTES", 1000)
    weights = {"w": W, **{name: RNG.normal(size=(33, 70)).astype(np.float32).T for name in "ab"}}
    save(lowered(lambda w, ids: {"y": 2 * w}), weights, Path("m.onnx"))
    assert Path("m.onnx").stat().st_size < 2000 < Path("m.onnx.data").stat().st_size
    np.testing.assert_equal(read_weights(Path("m.onnx")), weights)
