"""Runs trials in another process, because a faulty engine can abort, hang, or end a process's use of the GPU."""

from __future__ import annotations

import multiprocessing
import signal
import warnings
from typing import Any, Callable, Iterator, Sequence, Tuple

import torch

PATIENCE = 600  # seconds for one trial
Trial = Callable[[], Tuple[bool, str]]  # gives whether it passed, and details. It is pickled for the other process


def results(trials: Sequence[Trial]) -> Iterator[tuple[str, str]]:
    """Each trial's status, which is "ok", "wrong" or "error", and its details. A process that is lost is replaced."""
    context, done = multiprocessing.get_context("spawn"), 0
    while done < len(trials):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(trials[done:], sender), daemon=True)
        worker.start()
        sender.close()
        try:
            can_go_on = True
            while can_go_on and done < len(trials):
                status, details, can_go_on = _next(receiver, worker)
                yield status, details
                done += 1
        finally:
            worker.kill()
            worker.join()
            receiver.close()


def _next(receiver: Any, worker: Any) -> Any:
    if not receiver.poll(PATIENCE):
        return "error", f"It did not end in {PATIENCE} s.", False
    try:
        return receiver.recv()
    except EOFError:
        worker.join()
        code = worker.exitcode
        return "error", f"The process died: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}.", False


def _work(trials: Sequence[Trial], sender: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    torch.backends.cudnn.allow_tf32 = False  # otherwise eager's own rounding hides the comparison
    for trial in trials:
        with warnings.catch_warnings(record=True) as cautions:
            try:
                passed, details = trial()
                status = "ok" if passed else "wrong"
            except Exception as error:
                status, details = "error", f"{type(error).__name__}: {error}"
        lines = dict.fromkeys([details, *(str(caution.message) for caution in cautions)])
        sender.send((status, "\n".join(filter(None, lines)), can_go_on := _gpu_is_usable()))
        if not can_go_on:
            return


def _gpu_is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
