"""Keras: a root-mean-square loss, and one row that the model gets exactly right.

Run it with `gradguard run`, and with `--cured` after it.
"""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 4)).astype("float32")
x[70] = 0  # a padded row, for which a model without a bias predicts 0
y = x @ np.array([[1.0], [-2.0], [0.5], [3.0]], "float32")


def rms(target, prediction):
    return ops.sqrt(ops.mean(ops.square(prediction - target), axis=-1))


def cured(target, prediction):
    return ops.sqrt(ops.mean(ops.square(prediction - target)))  # one root for the whole batch


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, use_bias=False)])
model.compile(keras.optimizers.Adam(0.05), cured if "--cured" in sys.argv else rms)
history = model.fit(x, y, batch_size=32, epochs=20, shuffle=False, verbose=0)
print(f"The last loss is {history.history['loss'][-1]:.2f}")
