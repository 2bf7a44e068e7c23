"""Checked gradients for JAX: the guilty line, the cause and a fix, from inside jit."""

from ._diagnose.stats import tree_stats
from ._report import Finding, GradientError, GradientWarning, Report
from ._runtime.capture import load_capture
from ._runtime.delivery import wait
from ._runtime.detect import Status
from ._safe import *
from ._settings import configure
from ._transforms.check import check, check_balance, check_range, check_shape
from ._transforms.checked import checked
from ._transforms.explain import explain, gradient_flow
from ._transforms.grad import checked_grad, checked_value_and_grad
from ._transforms.stabilize import stabilize
from ._verify import Verification, verify_grad, verify_jacobian
