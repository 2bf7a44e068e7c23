"""Keys in JAX's caches, under which functions that JAX has already traced are traced anew.

Adding a key makes JAX miss its caches once, and isn't safe while another thread uses JAX. So this module is imported
together with JAX itself.
"""

import jax

# For a function whose code is edited for a trial, and whose trace must then be forgotten.
trial_context = jax.make_user_context()
# For `in_float64`. A trace from before gradguard's first use has lost its constants' values: see `constants.py`.
float64_context = jax.make_user_context()
