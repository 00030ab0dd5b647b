"""The graphs that PopART gets, and the exported ones, against JAX."""

import re
from pathlib import Path

import conformance
import jax
import numpy as np
import onnx
import pytest
from evaluation import session_of

from launcher.trainer.runners.graphs import by_path
from launcher.trainer.runners.ipu.program import BATCH, FACTORS, LOSS
from launcher.trainer.runners.ipu.sessions import TRAINING, Session
from launcher.trainer.runners.ipu.weights import sources_of
from launcher.trainer.runners.model import Model
from tests.helpers import LINE, SMALL_BERT, STACK, data_problems, oracle, workload
from tests.trainer.runners.ipu.common import TASKS, outputs_and_gradients

PIPELINE = ("hardware=ipu_pod4", "execution_mode=pipeline", "batch.micro=2")
PHASED = ("hardware=ipu_pod4", "execution_mode=phased", "batch.micro=2")
SLICES = "hardware={attention_slices:2,feed_forward_slices:4,embedding_slices:2}"
CASES = {
    **{name: (*task, *PIPELINE) for name, task in TASKS.items()},
    "spirals": (*TASKS["spirals"], "hardware=ipu_pod4", "batch.micro=2"),
    "in slices": (*TASKS["bert_pretraining"], *PHASED, SLICES),
    "in halves": (*TASKS["squad"], *PHASED, "hardware.split_layers=true"),
}


class Lowered:
    def __init__(self, *overrides):
        self.workload = loaded = workload(*overrides)
        self.parameters, self.graph = loaded.traced.parameters, loaded.traced.training
        # Random all over, since zero biases would hide mistakes.
        rng = np.random.default_rng(0)
        self.weights = jax.tree.map(
            lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), self.parameters.shapes
        )
        batch = loaded.runner.place(loaded.build(range(1)))
        self.batch = jax.tree.map(lambda leaf: leaf[0, 0, 0], batch)
        session = Session(TRAINING, loaded.plan, self.graph)
        self.settings = session.write(self.named(self.weights, self.graph.sources), Path())
        self.model = onnx.load("training.onnx")

    def named(self, weights, sources):
        return {name: x.within(np.asarray(weights[x.part][x.name])) for name, x in sources.items()}

    def in_jax(self, training):
        model = Model(
            self.workload.data.task, self.parameters, self.workload.plan.program, training
        )
        model.dropout_class = type("Off", (model.dropout_class,), {"_drop": lambda _, x, rate: x})
        model.dropout_class.fork = lambda self, index: self
        return model

    def marks(self, op):
        nodes = (node for node in self.model.graph.node if node.op_type == op)
        return {node.input[-1]: conformance.attributes(node) for node in nodes}


@pytest.mark.parametrize("name", CASES)
def test_a_graph_conforms_and_has_jaxs_loss_and_gradients(name):
    lowered, api = Lowered(*CASES[name]), oracle("popart_api.json")
    conformance.check_graph(api, lowered.model)
    conformance.check_gradients(api, lowered.model, LOSS)
    layout = lowered.workload.plan.layout
    if layout.mode != "replicated":
        phases = lowered.settings["phases"] if layout.mode == "phased" else None
        stages = conformance.check_placement(lowered.model, 4, not phases, phases)
        assert stages == layout.placement.stages

    model, names = lowered.in_jax(training=True), lowered.workload.traced.loss_names
    factors = np.linspace(0.2, 0.4, len(names), dtype=np.float32)

    def objective(weights, batch):
        by_name = dict(zip(names, factors, strict=True))
        return model.objective(model.predict(weights, batch), batch, by_name)[0]

    loss, gradients = jax.jit(jax.value_and_grad(objective))(lowered.weights, lowered.batch)
    inputs = by_path(lowered.batch, BATCH) | {FACTORS: factors}
    fed = {each.name: inputs[each.name] for each in lowered.model.graph.input}
    known, found = outputs_and_gradients(lowered.model, fed, LOSS)
    assert known[LOSS] == pytest.approx(float(loss), abs=1e-5)
    assert sum(x.size for x in found.values()) == lowered.parameters.count
    for weight, expected in lowered.named(gradients, lowered.graph.sources).items():
        np.testing.assert_allclose(found[weight], expected, 0, 1e-5, err_msg=weight)


@pytest.mark.parametrize("name", TASKS)
def test_an_exported_model_predicts_what_jax_does(name):
    lowered = Lowered(*CASES[name])
    weights = lowered.named(lowered.weights, sources_of(lowered.parameters))
    lowered.workload.exporter.write(weights, Path("model.onnx"))
    onnx.checker.check_model("model.onnx", full_check=True)
    model = onnx.load("model.onnx")
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 11)]
    assert not any(key.name.startswith("__") for x in model.graph.node for key in x.attribute)

    batch, session = jax.tree.map(lambda leaf: leaf[:1], lowered.batch), session_of(model)
    expected = jax.jit(lowered.in_jax(training=False).predict)(lowered.weights, batch)
    found = session.run(None, {x.name: batch.fields[x.name] for x in session.get_inputs()})
    for output, leaf in zip(found, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(output, leaf, 1e-5, 1e-5, strict=True)


def test_each_node_is_where_the_plan_has_its_part():
    memory = (
        "hardware={memory_proportion:[0.1,0.2,0.3,0.4],serialize_matmuls:true,projection_slices:4}"
    )
    lowered = Lowered(*SMALL_BERT, *PIPELINE, memory, "task.frozen=[layers.1.ff_out.*]")
    products = {
        name: [value for _, value in sorted(marks.items())]
        for name, marks in lowered.marks("MatMul").items()
    }
    # The proportion, the IPU and the stage, and then the pieces.
    assert products["layers.0.attention.qkv.kernel"] == pytest.approx(
        [0.3, 2, 2, 3, b"output_channels", 1]
    )
    assert products["layers.1.ff_out.kernel"] == pytest.approx([0.4, 3, 3, 4, b"reducing_dim", 1])
    assert products["nsp_head.pooler.kernel"] == pytest.approx([0.2, 1, 4])
    (tied,) = [marks for name, marks in products.items() if name.startswith("mlm_head/")]
    assert tied == pytest.approx([0.1, 0, 5, 4, b"output_channels", 1])
    assert [marks["ratio"] for marks in lowered.marks("Dropout").values()] == pytest.approx(
        [0.1] * 7
    )
    assert len(lowered.marks("Softmax")) == 2
    untrained = lowered.graph.sources.keys() - {x.name for x in lowered.model.graph.initializer}
    assert untrained == {"layers.1.ff_out.kernel", "layers.1.ff_out.bias"}


def test_each_slice_has_a_phase_and_weights_of_its_own():
    lowered = Lowered(*CASES["in slices"])
    phases = {name: marks["__execution_phase"] for name, marks in lowered.marks("MatMul").items()}
    outputs = [phases[f"layers.0.attention.output.kernel[{n}:{n + 8},0:16]"] for n in (0, 8)]
    assert outputs == [5, 6]  # two are reserved, two for the table, one for the other embeddings
    assert [phases[f"layers.1.ff_out.kernel[{n}:{n + 16},0:16]"] for n in (0, 48)] == [16, 19]
    assert "word_embedding.table[32:64,0:16]" in lowered.graph.trained


@pytest.mark.parametrize(("rounding", "dtype"), [("true", "FLOAT16"), ("false", "FLOAT")])
def test_weights_are_half_precision_only_with_stochastic_rounding(rounding, dtype):
    half = ("precision=float16", f"hardware.stochastic_rounding={rounding}")
    model = Lowered(*TASKS["bert_pretraining"], *PIPELINE, *half).model
    conformance.check_graph(oracle("popart_api.json"), model)
    conformance.check_placement(model, 4, is_pipeline=True)
    types = conformance.tensor_types(model)
    assert {each.data_type for each in model.graph.initializer} == {
        getattr(onnx.TensorProto, dtype)
    }
    products = {types[x.output[0]][0] for x in model.graph.node if x.op_type == "MatMul"}
    assert products == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize(
    ("fault", "words", "code"),
    [
        ("sort", "JAX's sort", "jnp.sort"),
        ("own_gradient", "reversed_gradient .* has a custom_vjp gradient", "reversed_gradient(x)"),
        ("noise", "has no form", "dropout.key()"),
    ],
)
def test_a_users_line_is_named(fault, words, code):
    task = (*LINE[2:], "task._target_=own_tasks.Unlowerable", f"task.fault={fault}")
    problem = data_problems(*task, "hardware=ipu_pod4")
    assert re.search(words, problem)
    file, line = re.search(r"\((\S+), line (\d+)\)", problem).groups()
    assert code in Path(file).read_text().splitlines()[int(line) - 1]


def test_the_least_memory_is_that_of_weights_moments_and_one_product():
    weights, product = 4 * (32 * 16 + 32), 4 * 2 * 8 * 32
    assert workload(*STACK, *PIPELINE).traced.least_bytes[0] == 4 * weights + product
    offloaded = workload(*STACK, *PIPELINE, "execution_mode.offload_optimizer=true")
    assert offloaded.traced.least_bytes[0] == 2 * weights + product
    problem = data_problems(*STACK, "hardware=ipu_pod4", "task.model.width=4096")
    assert re.match(r"hardware: IPU 0 needs at least 1,0\d\d,\d+,\d+ bytes .* has 897", problem)
