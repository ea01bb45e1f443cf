"""Shapes as people type them."""

from __future__ import annotations

import re
from typing import Sequence

import torch

from .._base.errors import dtype_name
from .._ir.dtypes import DTYPES
from .._ir.ports import Input
from .outcome import Failure

OPTION, PROFILE = "--shape", "--profile"
_DTYPES = {
    **{dtype_name(dtype): dtype for dtype in DTYPES},
    **dict.fromkeys(["float", "fp32"], torch.float32),
    **dict.fromkeys(["half", "fp16"], torch.float16),
    "double": torch.float64,
    "long": torch.int64,
    "int": torch.int32,
}
_TIMES = "[xX*\N{MULTIPLICATION SIGN}]"
_BY = f"(?:,|{_TIMES})"
_DTYPE = rf"(?:torch\.)?(?:{'|'.join(_DTYPES)})"
# A word that can only be a shape, or a piece of one that the shell has split.
_PIECE = re.compile(rf"(?:\w+=)?(?:torch\.Size|{_DTYPE}(?=\[))?(?:[\d\s()\[\].;]|(?<=\d)-|{_BY})+(?::\s*\w[\w.]*)?")
_SHAPE = re.compile(
    r"(?:(?P<name>[A-Za-z_]\w*)=)?"
    rf"(?:(?:torch\.Size|(?P<before>{_DTYPE}))?[(\[]+(?P<enclosed>[^()\[\]]*)[)\]]+|(?P<bare>[^()\[\]:]+))"
    r"(?::(?P<after>[A-Za-z].*))?"
)


def rejoined(words: Sequence[str]) -> list[str]:
    """Makes one word of each --shape and the pieces that follow it."""
    result: list[str] = []
    for word in words:
        last = result[-1] if result else ""
        if last in (OPTION, PROFILE) and not re.match(r"--|-[a-z]", word):
            result[-1] += f"={word}"
        elif last.startswith((f"{OPTION}=", f"{PROFILE}=")) and _PIECE.fullmatch(word) and word != ".":
            result[-1] += f" {word}"
        else:
            result.append(word)
    return result


def parse(text: str) -> list[Input]:
    """One shape or several. An input's name is its keyword, or empty."""
    tight = re.sub(rf"\s*({_BY}(?!\w*=)|[:=]|\.\.)\s*", r"\1", text.strip())
    tight = re.sub(r"[(\[]([^()\[\]]*)(?=[)\]])", lambda found: found[0][0] + ",".join(found[1].split()), tight)
    tight = re.sub(r"^[(\[]\s*((?:torch\.Size)?[(\[].*[)\]]),?[)\]]$", r"\1", tight)  # a list of shapes
    tight = re.sub(r"(:[A-Za-z][\w.]*|[)\]]),|;|,(?=\w+=)", r"\1 ", tight)  # where an input plainly ends
    if re.fullmatch(r"(\w+=)?[\d\s.-]+(:[\w.]+)?", tight):  # only spaces part the axes
        tight = ",".join(tight.split())
    words = tight.split()
    if any(a.isdecimal() and (b.isdecimal() or "," in b) for a, b in zip(words, words[1:])):
        raise _ambiguous(text, "spaces part both its axes and its inputs")
    return [_input(part) for word in words or [""] for part in _parted_by_commas(word)]


def _parted_by_commas(text: str) -> list[str]:
    """Where x parts the axes, as in 1x3x8x8,1x10."""
    parts = text.rstrip(",").split(",")
    has_by = [bool(re.search(rf"\d{_TIMES}\d", part)) for part in parts]
    if not any(has_by) or len(parts) == 1:
        return [text]
    if not all(has_by) or re.search(r"[(\[]", text):
        raise _ambiguous(text, "its commas may part axes or inputs")
    return parts


def _input(text: str) -> Input:
    if named := re.fullmatch(r"'?([A-Za-z_][\w.]*)'?:([\d(\[].*)", text):  # as trtexec takes it
        raise Failure(
            f"{text!r} is ambiguous. If {named[1]} is the model's keyword, write {named[1]}={named[2]}. "
            f"If it is the engine's name for the tensor, write {named[2]} and --input-names {named[1]}."
        )
    if not (found := _SHAPE.fullmatch(text)):
        raise _misread(text)
    dtype = found["after"] or found["before"] or "float32"
    if (name := dtype.lower().replace("torch.", "")) not in _DTYPES:
        raise Failure(f"{dtype} in {text} is not a dtype that an engine takes: {', '.join(map(dtype_name, DTYPES))}.")
    lengths = (found["bare"] or found["enclosed"]).rstrip(",")
    if re.fullmatch(r"\d+(-\d+)+", lengths):
        raise _ambiguous(text, "its dashes may part axes or give a range")
    axes = [_axis(axis, text) for axis in re.split(_BY, lengths)] if lengths or found["bare"] else []
    low, usual, high = (tuple(axis[place] for axis in axes) for place in range(3))
    return Input(found["name"] or "", _DTYPES[name], low, usual, high)


def _axis(text: str, shape: str) -> tuple[int, int, int]:
    """The least, usual and greatest length."""
    parts = re.split(r"\.\.|-", text)
    if len(parts) > 3 or not all(part.isdecimal() for part in parts):
        raise _misread(shape)
    low, usual, high = (int(parts[place]) for place in (0, len(parts) // 2, -1))
    if not 1 <= low <= usual <= high < 2**31:
        raise Failure(f"{text} in {shape} is no length. Lengths are from 1 to 2**31 - 1, and a range rises.")
    return low, usual, high


def _ambiguous(text: str, reason: str) -> Failure:
    return Failure(
        f"{text!r} is ambiguous: {reason}. Write 3x224x224 for axes, 1..8 for a range, and a --shape for each input."
    )


def _misread(text: str) -> Failure:
    return Failure(
        f"{text!r} is not a shape. Write 1x3x224x224, 1,3,224,224 or '(1, 3, 224, 224)'; 1x128:int64 for another "
        "dtype; and 1..8x3x224x224 for an axis that varies."
    )
