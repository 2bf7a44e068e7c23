"""NumPyro: a diffusion that is also observed at time 0. Run it with `gradguard run`, and with `--cured` after it."""

import sys

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

times = jnp.arange(8.0)
distances = 2 * jnp.sqrt(times)


def model():
    diffusivity = numpyro.sample("diffusivity", dist.LogNormal(0, 1))
    spread = jnp.sqrt(diffusivity * times)
    numpyro.sample("distance", dist.Normal(spread, 0.1), obs=distances)


def cured():
    diffusivity = numpyro.sample("diffusivity", dist.LogNormal(0, 1))
    spread = jnp.sqrt(diffusivity) * jnp.sqrt(times)
    numpyro.sample("distance", dist.Normal(spread, 0.1), obs=distances)


chosen = cured if "--cured" in sys.argv else model
guide = AutoNormal(chosen)
result = SVI(chosen, guide, numpyro.optim.Adam(0.05), Trace_ELBO()).run(jax.random.key(0), 500, progress_bar=False)
print(f"The diffusivity is {guide.median(result.params)['diffusivity']:.1f}")
