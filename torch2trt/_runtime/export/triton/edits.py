"""Brings a config.pbtxt up to date with a new engine, and keeps what the user has written in it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")
_OPENING, _CLOSING = ("{", "[", "<"), ("}", "]", ">")
_SPELLING = (":", ",", ";", "[", "]")  # which differ between ways to write the same


class _Field(NamedTuple):
    name: str
    start: int
    end: int
    value: list[str]


def read(path: Path) -> str:
    """Empty if the file has no fields."""
    text = path.read_bytes().decode("utf-8-sig", "surrogateescape")
    try:
        return text if list(_fields(text)) else ""
    except ValueError as error:
        raise FileExistsError(f"{path} cannot be read, so nothing was exported: {error}. Mend or delete it.") from error


def merged(path: Path, olds: Sequence[str], new: str) -> bytes:
    """`olds` are what exports may have written there. A field that both the user and the engine changed is an error."""
    if not (text := read(path)):
        return new.encode()
    for name in dict.fromkeys(field.name for each in (new, *olds) for field in _fields(each)):
        theirs, ours, before = _value(text, name), _value(new, name), [_value(old, name) for old in olds]
        if theirs == ours:
            continue
        if theirs in before or (name == "name" and theirs):  # which must be the folder's
            text = _replaced(text, name, new)
        elif any(old != ours for old in before) and not _still_fits(name, theirs, ours):
            raise FileExistsError(
                f"{path} has your edit of {name}, which this engine changes too, so nothing was exported. "
                "Undo that edit, delete the file, or export under another name."
            )
    return text.encode("utf-8", "surrogateescape")


def batches(text: bytes) -> bool:
    return _value(text.decode("utf-8", "replace"), "max_batch_size") not in ([], ["0"])


def _still_fits(name: str, theirs: list[str], ours: list[str]) -> bool:
    if name == "max_batch_size":
        return "".join(theirs).isdecimal() and 0 < int(theirs[0]) <= int(ours[0])
    return name == "dynamic_batching" and bool(ours)


def _replaced(text: str, name: str, new: str) -> str:
    ours = "\n".join(new[field.start : field.end] for field in _fields(new) if field.name == name)
    theirs = [field for field in _fields(text) if field.name == name]
    if not theirs:
        return f"{text.rstrip()}\n{ours}\n"
    for field in reversed(theirs[1:]):
        text = text[: field.start] + text[field.end :].lstrip("\r\n")
    return text[: theirs[0].start] + ours + text[theirs[0].end :]


def _value(text: str, name: str) -> list[str]:
    return [token for field in _fields(text) if field.name == name for token in field.value]


def _fields(text: str) -> Iterator[_Field]:
    """Those at the top level of protobuf's text format."""
    tokens = (token for token in _TOKEN.finditer(text) if not token[0].startswith("#"))
    for name in tokens:
        if name[0] in (",", ";"):
            continue
        value, depth = [], 0
        for token in tokens:
            depth += (token[0] in _OPENING) - (token[0] in _CLOSING)
            value += [] if token[0] in _SPELLING else [token[0]]
            if depth <= 0 and token[0] != ":":
                break
        else:
            depth = -1
        if depth or not name[0].isidentifier():
            raise ValueError(f"line {text.count(chr(10), 0, name.start()) + 1} does not start a whole field")
        yield _Field(name[0], name.start(), token.end(), value)
