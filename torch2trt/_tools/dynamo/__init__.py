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
    from .graph import read
    from .program import Program
    from .settings import checked_settings

    settings = checked_settings(options or {}, mode)
    return Program(read(module), settings).call
