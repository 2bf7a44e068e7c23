"""Takes the log-gamma function and its slope from SciPy through pure_callback, in a count model; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

DIFFERS = "none"
ARGNUMS = 0


def reference(params, x, counts):
    mean = jnp.exp(jnp.tanh(x @ params["hidden"]) @ params["head"] + params["offset"])
    r, gammaln = jax.nn.softplus(params["dispersion"]), jax.scipy.special.gammaln
    choose = gammaln(counts + r) - gammaln(r) - gammaln(counts + 1)
    return -jnp.mean(choose + r * jnp.log(r / (r + mean)) + counts * jnp.log(mean / (r + mean)))


def on_host(function, x):
    call = lambda x: function(np.asarray(x)).astype(x.dtype)
    return jax.pure_callback(call, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


@jax.custom_jvp
def log_gamma(x):
    return on_host(scipy.special.gammaln, x)


log_gamma.defjvps(lambda dx, _, x: dx * on_host(scipy.special.digamma, x))


def candidate(params, x, counts):
    r = jnp.logaddexp(params["dispersion"], 0)

    def one(x, counts):
        logits = params["offset"] - jnp.log(r) + jnp.dot(jnp.tanh(jnp.dot(x, params["hidden"])), params["head"])
        top, bottom = log_gamma(jnp.stack([counts + r, counts + 1]))
        return (counts + r) * jax.nn.softplus(logits) - counts * logits + bottom - top

    return jax.vmap(one)(x, counts).mean() + log_gamma(r).mean()


def make_args():
    rng = np.random.default_rng(56)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    params = {"hidden": init(7, 14), "head": init(14, 5), "offset": 1 + init(5), "dispersion": 1 + init(5)}
    return params, normal(16, 7), jnp.asarray(rng.poisson(4, (16, 5)), jnp.float32)
