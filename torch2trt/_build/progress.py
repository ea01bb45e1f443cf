"""Shows a long build's progress on one line of a terminal or a notebook, and stops the build if TensorRT can."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator

from .. import _trt
from .._base import interrupts, status_line


class Progress:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._phases: dict[str, list[int]] = {}  # steps done, and in all
        self._monitor: Any = None  # TensorRT only borrows it

    def shown(self) -> ContextManager[None]:
        """Goes around the wait for the build."""
        return status_line.shown(self._status)

    @contextlib.contextmanager
    def monitoring(self, config: Any, is_interrupted: Callable[[], bool]) -> Iterator[None]:
        """Goes around the build itself."""
        if getattr(config, "progress_monitor", "absent") is not None:  # a custom converter may have set its own
            yield
            return
        self._monitor = config.progress_monitor = _monitor_class()(self._phases, is_interrupted)
        try:
            yield
        finally:
            config.progress_monitor = None

    def _status(self, seconds: float) -> str:
        if interrupts.abandoned_jobs():
            return f"Waiting for TensorRT to end an interrupted build: {seconds:.0f} s"
        phases = [f"{name} {done}/{count}" for name, (done, count) in self._phases.copy().items()]
        del phases[1:-1]  # all of them would not fit on a line
        return ", ".join([f"Building {self._model_name}: {seconds:.0f} s", *phases])


@functools.lru_cache(maxsize=None)
def _monitor_class() -> Any:
    class Monitor(_trt.library().IProgressMonitor):  # type: ignore[misc]
        """The builder may call it from several threads."""

        def __init__(self, phases: dict[str, list[int]], is_interrupted: Callable[[], bool]) -> None:
            super().__init__()
            self._phases, self._is_interrupted = phases, is_interrupted

        def phase_start(self, name: str, parent: str | None, count: int) -> None:
            self._phases[name] = [0, count]

        def step_complete(self, name: str, step: int) -> bool:
            if phase := self._phases.get(name):
                phase[0] = step + 1
            return not (interrupts.is_abandoned() or self._is_interrupted())

        def phase_finish(self, name: str) -> None:
            self._phases.pop(name, None)

    return Monitor
