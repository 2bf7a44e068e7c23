# The public names. Type checkers read this file, and so does `__init__.py`, which loads each name on first use.

from . import extend as extend, sinks as sinks, testing as testing
from ._audit.audit import audit as audit
from ._audit.setup import Setup as Setup
from ._audit.step.audit_step import audit_step as audit_step
from ._check.check import (
    check as check,
    check_balance as check_balance,
    check_range as check_range,
    check_shape as check_shape,
)
from ._checked.checked import checked as checked
from ._checked.grad import checked_grad as checked_grad, checked_value_and_grad as checked_value_and_grad
from ._checked.status import Status as Status
from ._compare.compare import compare as compare, save_fingerprints as save_fingerprints
from ._compare.side import ForeignReference as ForeignReference
from ._delivery.capture import Capture as Capture, load_capture as load_capture
from ._delivery.waiting import wait as wait
from ._device.stats import tree_stats as tree_stats
from ._explain.explain import explain as explain, gradient_flow as gradient_flow
from ._explain.simulate import simulate_precision as simulate_precision
from ._float64.in_float64 import in_float64 as in_float64
from ._report import (
    Chart as Chart,
    Finding as Finding,
    Frame as Frame,
    GradientError as GradientError,
    GradientWarning as GradientWarning,
    Kind as Kind,
    Outcome as Outcome,
    OutcomeStatus as OutcomeStatus,
    Phase as Phase,
    Report as Report,
    Severity as Severity,
    SkipReason as SkipReason,
    Table as Table,
    Verdict as Verdict,
)
from ._safe.backward import clip_gradient as clip_gradient, scale_gradient as scale_gradient
from ._safe.branch import safe_where as safe_where
from ._safe.elementwise import (
    safe_arccos as safe_arccos,
    safe_arccosh as safe_arccosh,
    safe_arcsin as safe_arcsin,
    safe_arctan2 as safe_arctan2,
    safe_arctanh as safe_arctanh,
    safe_divide as safe_divide,
    safe_exp as safe_exp,
    safe_hypot as safe_hypot,
    safe_log as safe_log,
    safe_log1p as safe_log1p,
    safe_power as safe_power,
    safe_rsqrt as safe_rsqrt,
    safe_sqrt as safe_sqrt,
    safe_xlogy as safe_xlogy,
)
from ._safe.linalg import EighResult as EighResult, SVDResult as SVDResult, safe_eigh as safe_eigh, safe_svd as safe_svd
from ._safe.norms import safe_norm as safe_norm, safe_normalize as safe_normalize, safe_std as safe_std
from ._safe.softmax import (
    safe_log_softmax as safe_log_softmax,
    safe_logsumexp as safe_logsumexp,
    safe_softmax as safe_softmax,
)
from ._settings import configure as configure
from ._stabilize.bypass import bypass as bypass
from ._stabilize.stabilize import stabilize as stabilize
from ._sweep.evaluate import SweepClass as SweepClass
from ._sweep.result import Sweep as Sweep
from ._sweep.sweep import sweep as sweep
from ._training.guard import GuardState as GuardState, guard as guard
from ._training.monitor import MonitorState as MonitorState, monitor as monitor
from ._training.probe import probe as probe
from ._training.records import Record as Record
from ._verify.api import verify_grad as verify_grad, verify_jacobian as verify_jacobian
from ._verify.result import LeafCheck as LeafCheck, Verification as Verification
from ._watch.watch import WatchedStep as WatchedStep, watch as watch
