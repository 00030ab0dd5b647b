"""A Flax NNX conv net with batch norm and dropout: which way do an image's stripes run?"""

import numpy as np
import optax
from flax import nnx

import launcher


class ConvNet(nnx.Module):
    def __init__(self, width, classes, rngs):
        self.first = nnx.Conv(1, width, (3, 3), use_bias=False, rngs=rngs)
        self.first_norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.second = nnx.Conv(width, width, (3, 3), strides=2, use_bias=False, rngs=rngs)
        self.second_norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.first_norm(self.first(images)))
        x = nnx.relu(self.second_norm(self.second(x)))
        return self.output(self.dropout(x.mean(axis=(1, 2))))


class Classifier(launcher.BatchTask):
    def __init__(self, images, size, classes, width):
        self.images, self.size, self.classes, self.width = images, size, classes, width

    def examples(self, split):
        rng = np.random.default_rng(0 if split == "train" else 1)
        count = self.images if split == "train" else self.images // 8
        labels = rng.integers(self.classes, size=count)
        angles = (np.pi * labels / self.classes)[:, None, None]
        rows, columns = np.indices((self.size, self.size))
        waves = rows * np.cos(angles) + columns * np.sin(angles) + rng.uniform(0, 7, angles.shape)
        images = (5 + np.sin(waves) + rng.normal(size=waves.shape)).astype(np.float32)
        return [{"image": x[..., None], "label": y} for x, y in zip(images, labels, strict=True)]

    def split(self, key):
        return nnx.split(ConvNet(self.width, self.classes, nnx.Rngs(key)), nnx.Param, ...)

    def init(self, key):
        self.graph, params, _ = self.split(key)
        return params

    def init_state(self, key):
        return self.split(key)[2]  # the running statistics, and the dropout's random stream

    def predict(self, params, state, batch, context):
        model = nnx.merge(self.graph, params, state)
        model.train() if context.training else model.eval()
        logits = model(batch["image"])
        return logits, nnx.split(model, nnx.Param, ...)[2]

    def losses(self, logits, batch):
        return {"class": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])}

    def metrics(self, logits, batch):
        return {"accuracy": logits.argmax(axis=-1) == batch["label"]}
