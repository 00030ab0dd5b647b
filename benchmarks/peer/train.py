"""Tiny BERT as an ordinary JAX script under Hydra: one jit, Optax, evaluation and a saved state.

It borrows the launcher's model and examples, so that both sides do the same arithmetic.
"""

import pickle
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base="1.3", config_path=".", config_name="train")
def main(config):
    import jax
    import numpy as np
    import optax

    from launcher import Dropout
    from launcher.tasks.bert_pretraining import BertPretraining
    from launcher.tasks.bert_pretraining.settings import BertPretrainingSettings
    from launcher.trainer.data.cache import DataCache

    jax.config.update("jax_compilation_cache_dir", f"{config.cache_dir}/xla")
    settings = BertPretrainingSettings(_target_="bert", model=dict(config.model))
    task = BertPretraining(**settings.arguments)
    task.prepare(DataCache(Path(config.cache_dir)))
    rng = np.random.default_rng(0)

    def batch(examples, indices):
        rows = [task.augment(examples[int(index)], rng) for index in indices]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)

    def losses(params, example, key, is_training):
        dropout = Dropout(key, is_training)
        x = task.word_embedding(params, None, example, dropout)
        x = task.input_embedding(params, x, example, dropout)
        for index in range(task.sizes.num_layers):
            layer = jax.tree.map(lambda leaf, index=index: leaf[index], params["layers"])
            x = task.layer(layer, x, example, dropout)
        for part in (task.mlm_transform, task.mlm_head, task.nsp_head):
            x = part(params, x, example, dropout)
        return task.losses(x, example)

    def loss(params, examples, keys, is_training):
        each = jax.vmap(lambda example, key: losses(params, example, key, is_training))
        sums = each(examples, keys)
        return sums["mlm"].sum() / examples["masked_count"].sum() + sums["nsp"].mean()

    schedule = optax.warmup_cosine_decay_schedule(0, config.lr, config.steps // 10, config.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    def step(params, state, examples, keys):
        value, gradients = jax.value_and_grad(loss)(params, examples, keys, True)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    step, evaluate = jax.jit(step, donate_argnums=(0, 1)), jax.jit(loss, static_argnums=3)
    params = jax.jit(task.init)(jax.random.key(0))
    state = jax.jit(optimizer.init)(params)
    training, held_out = task.examples("train"), task.examples("eval")
    for _ in range(config.steps):
        keys = rng.integers(2**32, size=(16, 2), dtype=np.uint32)
        examples = batch(training, rng.integers(len(training), size=16))
        params, state, _ = step(params, state, examples, keys)
    starts = range(0, len(held_out) - 15, 16)
    scores = [evaluate(params, batch(held_out, range(n, n + 16)), keys, False) for n in starts]
    print(f"lr {config.lr}: held-out loss {np.mean(scores):.4f}")
    saved = Path(HydraConfig.get().runtime.output_dir, "state.pickle")
    saved.write_bytes(pickle.dumps(jax.device_get(jax.tree.leaves((params, state)))))


if __name__ == "__main__":
    main()
