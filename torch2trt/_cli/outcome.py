"""How a command ends."""

from __future__ import annotations

import contextlib
import enum
import re
from typing import Any, Iterator, NamedTuple

_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\ud800-\udfff]")  # with the bytes of a file name that is not UTF-8


class Exit(enum.IntEnum):
    OK = 0
    MISMATCH = 1
    USAGE = 2  # in the arguments, the files that they name, or the user's code
    REFUSED = 3
    UNAVAILABLE = 4  # this machine lacks a GPU, TensorRT, a package or memory
    FAULT = 5
    INTERRUPTED = 130


class Outcome(NamedTuple):
    text: str
    facts: dict[str, Any]  # for --json
    code: Exit = Exit.OK


class Failure(Exception):
    """Shown with no traceback."""

    def __init__(self, text: str, code: Exit = Exit.USAGE) -> None:
        super().__init__(text)
        self.code = code


@contextlib.contextmanager
def failing_on(*kinds: type[Exception], code: Exit = Exit.USAGE, prefix: str = "") -> Iterator[None]:
    """For errors whose own message is what the user needs."""
    try:
        yield
    except kinds as error:
        raise Failure(f"{prefix}{error}", code) from error


def one_line(name: str) -> str:
    """Quoted if it has a line break, or anything else that is not shown as itself."""
    return name if name.isprintable() else repr(name)


def printable(text: str) -> str:
    """Names come from files, and a terminal would obey their control characters."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def table(rows: list[tuple[str, str]]) -> str:
    """Labels, and beside each its text."""
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(label.ljust(width) + text.replace("\n", "\n" + " " * width) for label, text in rows)
