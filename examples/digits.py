"""An Equinox classifier on scikit-learn's digits. Some pixels are always blank, so standardising divides 0 by 0."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradguard as gg


def standardise(images, mean, std):
    return (images - mean) / std


def standardise_safely(images, mean, std):
    return (images - mean) / jnp.maximum(std, 1.0)


def train(prepare):
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    mean, std = x.mean(axis=0), x.std(axis=0)
    model, optimizer = eqx.nn.MLP(64, 10, 64, 1, key=jax.random.key(0)), optax.adam(1e-2)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    def logits(model, images):
        return jax.vmap(model)(prepare(images, mean, std))

    @gg.checked
    def loss(model, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits(model, images), labels).mean()

    @gg.checked
    @eqx.filter_jit
    def step(model, state, images, labels):
        updates, state = optimizer.update(eqx.filter_grad(loss)(model, images, labels), state)
        return eqx.apply_updates(model, updates), state

    for _ in range(10):
        for start in range(0, len(x) - 63, 64):
            model, state = step(model, state, x[start : start + 64], y[start : start + 64])
    return jnp.mean(logits(model, jnp.asarray(x_test)).argmax(axis=1) == y_test)


if __name__ == "__main__":
    try:
        train(standardise)
    except gg.GradientError as error:
        error.report.show()
    print(f"With the deviation kept at 1 or above, test accuracy is {train(standardise_safely):.1%}.")
