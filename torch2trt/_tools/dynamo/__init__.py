"""The backend of `torch.compile(model, backend="torch2trt")`, which torch finds by its entry point.

`graph` reads what Dynamo traced. A `program` is planned on its first call: `trial` finds each run of operations that
leaves no mark, and a `part` converts it as `torch2trt()` would a model. All else runs in PyTorch, in the same order.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping


def backend(
    module: Any, example_inputs: Any, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Nothing is built yet: a conversion needs real values, and must not run inside Dynamo's trace."""
    from torch._dynamo import config

    from .graph import read
    from .program import Program
    from .settings import checked_settings

    settings = checked_settings(options or {}, mode)
    # Older versions take a module's attributes for constants by default. Dynamo makes its guards after this call.
    if not getattr(config, "guard_nn_modules", True):
        config.guard_nn_modules = True
    return Program(read(module), settings).call
