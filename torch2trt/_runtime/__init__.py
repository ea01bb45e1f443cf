"""From an `Engine` to results, checkpoints and exports. Nothing here imports the compiler."""

from __future__ import annotations

from typing import Any

from .engine import Engine as Engine
from .engine import Names as Names
from .executor import Executor as Executor
from .foreign import HostExecutor, host_names, signature_of
from .shape_profiles import ProfilesExecutor


def executor_for(engine: Engine, names: Names | None = None, context: Any = None) -> Executor:
    """Loads `engine` if need be. The executor has an execution context of its own, unless one is given."""
    engine.load()
    assert engine.device is not None
    if engine.signature and engine.signature.profile_count > 1 and context is None:
        return ProfilesExecutor(engine.handle, engine.signature, engine.device)
    if engine.signature:
        return Executor(engine.handle, engine.signature, engine.device, context)
    signature = signature_of(engine.handle, names or Names())
    return (HostExecutor if host_names(engine.handle) else Executor)(engine.handle, signature, engine.device, context)
