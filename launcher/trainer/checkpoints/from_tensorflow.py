"""A program that copies a TensorFlow checkpoint's tensors into a safetensors file."""

import sys

import numpy as np
import safetensors.numpy
import tensorflow as tf


def main(prefix: str, target: str) -> None:
    reader = tf.train.load_checkpoint(prefix)
    names = [name for name, kind in reader.get_variable_to_dtype_map().items() if kind != tf.string]
    safetensors.numpy.save_file({name: np.array(reader.get_tensor(name)) for name in names}, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
