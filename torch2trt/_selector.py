"""TensorRT 8 asks an algorithm selector about each layer that it has timed, and gives up if that allows no kernel."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

from . import _tensorrt


def install(config: Any, select: Callable[[Any, list[Any]], list[int]]) -> Any:
    """Gives the selector, which the builder only borrows."""
    trt = _tensorrt.library()

    class Selector(trt.IAlgorithmSelector):  # type: ignore[misc,name-defined]
        def select_algorithms(self, context: Any, choices: list[Any]) -> list[int]:
            return select(context, choices)

        def report_algorithms(self, contexts: list[Any], choices: list[Any]) -> None:
            """TensorRT requires this method."""

    config.set_flag(trt.BuilderFlag.REJECT_EMPTY_ALGORITHMS)
    config.algorithm_selector = selector = Selector()
    return selector


def can_stop(config: Any) -> bool:
    """Later versions have a progress monitor for that. To a user's selector, no kernel may mean any kernel."""
    if hasattr(config, "progress_monitor") or not hasattr(config, "algorithm_selector"):
        return False
    return config.algorithm_selector is None or config.get_flag(_tensorrt.library().BuilderFlag.REJECT_EMPTY_ALGORITHMS)


@contextlib.contextmanager
def stopping(config: Any, is_interrupted: Callable[[], bool]) -> Iterator[None]:
    """Goes around the build, and raises if it has stopped it, so that no refusal is saved as a timing."""
    earlier, refused = config.algorithm_selector, []

    def select(context: Any, choices: list[Any]) -> list[int]:
        if is_interrupted():
            refused.append(context.name)
            return []
        return list(earlier.select_algorithms(context, choices) if earlier else range(len(choices)))

    _borrowed = install(config, select)
    yield
    if refused:
        raise KeyboardInterrupt
