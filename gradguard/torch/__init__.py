"""A PyTorch model as the reference of `gg.compare`. No other part of gradguard imports PyTorch.

- Running it: `_model.py`, which has `_borrowing.py` put everything back. `_calls.py` sees each call of a function such
  as `F.gelu`, and `_operations.py` each of the operations that those consist of. `_recording.py` takes fingerprints.
- Comparing: `_comparison.py` leads, and `_side.py` gives the results in the JAX model's layout. `_weights.py`,
  `_randomness.py`, `_tables.py` and `_statistics.py` explain what no formula does.
- Conventions: PyTorch is run with JAX's convention in place of its own. `_conventions.py` searches among the
  alternatives in `_layers.py`, `_orders.py` and `_kinks.py`, and `_jax_lines.py` finds the line that has each.
- `_optimizers/` compares `torch.optim` with Optax.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "gradguard.torch needs PyTorch, which is not installed. Install gradguard with its `torch` extra, or see "
        "https://pytorch.org/get-started for a build without CUDA, which is enough.",
        name="torch",
    ) from None

from ._optimizers.compare import compare_optimizers
from ._reference import TorchReference, reference

__all__ = ["TorchReference", "compare_optimizers", "reference"]
