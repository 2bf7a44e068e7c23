"""The private files of other libraries that only pass a call on, or spell out an operator.

A report shows the lines inside a library that lie between the user's line and a fault. It leaves these files out, since
the line that uses one of them says more than any line in it. A traceback tells them only by their paths.
"""

import os

PLUMBING = """jaxtyping/ beartype/ typeguard/ equinox/internal/ equinox/_jit.py equinox/_ad.py equinox/_errors.py
    equinox/_module/ equinox/_make_jaxpr.py equinox/_vmap_pmap.py flax/linen/module.py flax/core/ flax/nnx/transforms/
    haiku/_src/module.py keras/src/backend/ keras/src/ops/ keras/src/utils/traceback_utils.py""".split()


def is_plumbing(file: str) -> bool:
    path = file.replace(os.sep, "/")
    return any(f"/{part}" in path for part in PLUMBING)
