"""A key in JAX's caches, so that a function whose code is edited for a trial is traced anew, and then forgotten.

Adding a key makes JAX miss its caches once, and isn't safe while another thread uses JAX. So this module is imported
together with JAX itself.
"""

import jax

trial_context = jax.make_user_context()
