"""`torch._assert_async` has no result, so it is tied to one of the model's, and checked on each call."""

from __future__ import annotations

from typing import Any, Sequence

from ...._ir.ops import ASSERTED


def asserted(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    condition, *message = (*args, *sorted(kwargs.values(), key=lambda value: isinstance(value, str)))
    reason = f"torch._assert_async fails ({message[0]})" if message else "torch._assert_async fails"
    return ASSERTED(condition.reshape(()).bool(), reason)
