"""The `torch2trt` command. docs/reference/command.md describes it."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import sys
import traceback
import warnings
from typing import Any, Iterator, NoReturn, Sequence

from .._base.capacity import is_out_of_memory
from .outcome import Exit, Failure, Outcome, printable
from .parser import parse
from .wording import with_options


def run() -> NoReturn:
    """The process's entry point."""
    try:
        code = main(sys.argv[1:])
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(Exit.FAULT)
    if "--json" in sys.argv:
        os.dup2(2, 1)  # the user's code may print at exit too
    sys.exit(code)


def main(words: Sequence[str]) -> int:
    as_json = "--json" in words
    with _stdout_diverted() if as_json else contextlib.nullcontext(), _warnings_shown() as cautions:
        outcome = _outcome(words)
    if "error" in outcome.facts:
        print(f"torch2trt: {printable(outcome.facts['error'])}", file=sys.stderr)
    if as_json:
        document = {"exit_code": int(outcome.code), "error": None, "warnings": cautions, **outcome.facts}
        print(json.dumps(document, indent=2), flush=True)
    elif outcome.text:
        print(printable(outcome.text), flush=True)
    return int(outcome.code)


def _outcome(words: Sequence[str]) -> Outcome:
    try:
        options = parse(words)
        outcome: Outcome = importlib.import_module(f".{options.command}", __name__).run(options)
        return outcome
    except SystemExit:  # --help and --version
        return Outcome("", {})
    except Failure as failure:
        code, text = failure.code, with_options(str(failure))
    except OSError as error:
        code, text = Exit.USAGE, str(error)
    except KeyboardInterrupt:
        code, text = Exit.INTERRUPTED, "Interrupted."
    except Exception as error:
        if is_out_of_memory(error):
            code, text = Exit.UNAVAILABLE, f"There is not enough memory. {error}"
        else:
            traceback.print_exc()
            code, text = Exit.FAULT, f"{type(error).__name__}: {error}\nPlease report this, with `torch2trt doctor`."
    return Outcome("", {"error": text}, code)


@contextlib.contextmanager
def _stdout_diverted() -> Iterator[None]:
    """To stderr, also for what C code and other processes write."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


@contextlib.contextmanager
def _warnings_shown() -> Iterator[list[str]]:
    """Each once, and without the line of torch2trt that gave it."""
    shown: list[str] = []

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if (text := with_options(str(message))) not in shown:
            shown.append(text)
            print(f"WARNING: {printable(text)}", file=sys.stderr, flush=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield shown
