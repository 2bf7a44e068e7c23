"""The search for a wrong slope by itself, since all of `explain` takes twice as long."""

import jax.numpy as jnp

from gradguard._calls.call import Call
from gradguard._diagnose.wrong.blame import wrong_gradients
from gradguard._report.messages import describe
from gradguard._verify.verdicts import verify_formula


def findings(loss, x):
    traced = Call(loss, (jnp.asarray(x),), {}).trace()
    wrt = [traced.closed]
    return list(map(describe, wrong_gradients(traced, wrt, verify_formula(traced, wrt))))
