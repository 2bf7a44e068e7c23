"""The verifier: is a derivative right? It asks three questions, and `verdicts.py` combines the answers.

- `formula.py`: does the derivative agree with finite differences, if both are computed in 64 bits?
- `accuracy.py`: does the derivative that the user gets, in their own dtypes, agree with that 64-bit one?
- `values.py`: do custom rules return the same values as their functions?
"""

from .._report.evidence.verify import Code
from .api import verify_grad, verify_jacobian
from .deliberate import deliberate_sites
from .result import Accuracy, LeafCheck, Verification
from .verdicts import accuracy_without_jit, verify_formula, verify_gradients, verify_traced, verify_values

__all__ = [
    "Accuracy",
    "Code",
    "LeafCheck",
    "Verification",
    "accuracy_without_jit",
    "deliberate_sites",
    "verify_formula",
    "verify_grad",
    "verify_gradients",
    "verify_jacobian",
    "verify_traced",
    "verify_values",
]
