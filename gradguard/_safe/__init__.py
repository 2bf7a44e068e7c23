"""The `safe_*` functions, whose derivatives are finite at singular points, and `clip_gradient` and `scale_gradient`."""

from .backward import clip_by_norm, clip_gradient, global_norm, scale_gradient
from .branch import safe_where
from .elementwise import (
    safe_arccos,
    safe_arccosh,
    safe_arcsin,
    safe_arctan2,
    safe_arctanh,
    safe_divide,
    safe_exp,
    safe_hypot,
    safe_log,
    safe_log1p,
    safe_power,
    safe_rsqrt,
    safe_sqrt,
    safe_xlogy,
)
from .linalg import safe_eigh, safe_svd
from .norms import safe_norm, safe_normalize, safe_std
from .softmax import safe_log_softmax, safe_logsumexp, safe_softmax

__all__ = [
    "clip_by_norm",
    "clip_gradient",
    "global_norm",
    "safe_arccos",
    "safe_arccosh",
    "safe_arcsin",
    "safe_arctan2",
    "safe_arctanh",
    "safe_divide",
    "safe_eigh",
    "safe_exp",
    "safe_hypot",
    "safe_log",
    "safe_log1p",
    "safe_log_softmax",
    "safe_logsumexp",
    "safe_norm",
    "safe_normalize",
    "safe_power",
    "safe_rsqrt",
    "safe_softmax",
    "safe_sqrt",
    "safe_std",
    "safe_svd",
    "safe_where",
    "safe_xlogy",
    "scale_gradient",
]
