"""`jax.export` under `gradguard run`. It refuses the callback of a checked gradient, so the check is left out."""

from collections.abc import Callable
from typing import Any

import jax

# JAX's caches tell the values of such a context apart, so an unchecked trace never replaces a checked one.
without_checks = jax.make_user_context(False)


def export_replacement(original: Callable[..., Any]) -> Callable[..., Any]:
    def export(*args: Any, **options: Any) -> Callable[..., Any]:
        exporter = original(*args, **options)

        def do_export(*args: Any, **kwargs: Any) -> Any:
            # Most functions have no gradient in them. Trying those as they are saves a second trace.
            try:
                return exporter(*args, **kwargs)
            except NotImplementedError as error:
                if "callback" not in str(error):
                    raise
            with without_checks(True):
                return exporter(*args, **kwargs)

        return do_export

    return export
