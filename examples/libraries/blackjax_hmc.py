"""BlackJAX: a healthy sampler, many of whose proposals leave the domain. `gradguard run` lets it finish."""

import blackjax
import jax
import jax.numpy as jnp


def log_density(x):
    return jnp.sum(jnp.log(x) - x)


sampler = blackjax.hmc(log_density, step_size=0.5, inverse_mass_matrix=jnp.ones(1), num_integration_steps=5)
step, state, samples = jax.jit(sampler.step), sampler.init(jnp.ones(1)), []
for key in jax.random.split(jax.random.key(0), 1000):
    state, info = step(key, state)
    samples.append(state.position)
print(f"The mean is {jnp.mean(jnp.stack(samples)):.1f}")
