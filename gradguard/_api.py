"""The public names."""

from ._audit import Setup, Sweep, audit, sweep
from ._report import Finding, GradientError, GradientWarning, Report
from ._runtime.capture import load_capture
from ._runtime.delivery import wait
from ._runtime.detect import Status
from ._runtime.stats import tree_stats
from ._safe import (
    clip_gradient,
    safe_arccos,
    safe_arccosh,
    safe_arcsin,
    safe_arctan2,
    safe_arctanh,
    safe_divide,
    safe_eigh,
    safe_exp,
    safe_hypot,
    safe_log,
    safe_log1p,
    safe_log_softmax,
    safe_logsumexp,
    safe_norm,
    safe_normalize,
    safe_power,
    safe_rsqrt,
    safe_softmax,
    safe_sqrt,
    safe_std,
    safe_svd,
    safe_where,
    safe_xlogy,
    scale_gradient,
)
from ._settings import configure
from ._training import GuardState, guard, monitor, probe
from ._transforms.check import check, check_balance, check_range, check_shape
from ._transforms.checked import checked
from ._transforms.explain import explain, gradient_flow
from ._transforms.grad import checked_grad, checked_value_and_grad
from ._transforms.stabilize import stabilize
from ._verify import Verification, verify_grad, verify_jacobian

__all__ = [
    "Finding",
    "GradientError",
    "GradientWarning",
    "GuardState",
    "Report",
    "Setup",
    "Status",
    "Sweep",
    "Verification",
    "audit",
    "check",
    "check_balance",
    "check_range",
    "check_shape",
    "checked",
    "checked_grad",
    "checked_value_and_grad",
    "clip_gradient",
    "configure",
    "explain",
    "gradient_flow",
    "guard",
    "load_capture",
    "monitor",
    "probe",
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
    "stabilize",
    "sweep",
    "tree_stats",
    "verify_grad",
    "verify_jacobian",
    "wait",
]
