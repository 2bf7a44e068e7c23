"""Recognising JAX's and XLA's errors by their wording. JAX has no exception classes for these."""

import re

_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory (allocating|while trying)")
_NO_CPU_KERNEL = (
    re.compile(r"rule for primitive '(?P<name>[^']+)' not found for platform cpu"),
    re.compile(r"No FFI handler registered for (?P<name>\S+) on a platform Host"),
    re.compile(r"No registered implementation for .*custom call to (?P<name>\S+) for Host"),
)
_NO_CPU_PALLAS = "Only interpret mode is supported on CPU backend"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | ValueError) and bool(_OUT_OF_MEMORY.search(str(error)))


def kernel_missing_on_cpu(error: BaseException) -> str | None:
    """If an error says that a kernel has no version for the CPU: a phrase that names it, for a report."""
    message = str(error)
    for pattern in _NO_CPU_KERNEL:
        if match := pattern.search(message):
            return f"the kernel {match['name']}"
    return "a Pallas kernel" if _NO_CPU_PALLAS in message else None
