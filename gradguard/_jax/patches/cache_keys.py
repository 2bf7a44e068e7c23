"""Two more keys in JAX's caches, under which a function that JAX has already traced is traced anew.

The alternative, `jax.clear_caches`, would make the user's whole program compile again. Adding a key makes JAX miss its
caches once too, and isn't safe while another thread uses JAX. So this module is imported together with JAX itself,
before anything is cached.
"""

import jax

# For a function whose code is edited for a trial, and whose trace must then be forgotten.
trial_context = jax.make_user_context()
# For `in_float64`. A trace from before gradguard's first use has lost its constants' values: see `constants.py`.
float64_context = jax.make_user_context()
