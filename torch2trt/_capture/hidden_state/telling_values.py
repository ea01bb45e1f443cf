"""Where Python shows no use of an unknown, the values at which the model's code could tell are tried instead."""

from __future__ import annotations

import operator
import re
from types import CodeType
from typing import Any, Callable, Iterable, Iterator, Sequence

from ..._base.errors import Location
from ..isolation.holders import Holder
from ..isolation.model_code import instructions
from ..locations import is_installed
from .lineage import Influence, Reaches

_LONG, _LONGEST = 2048, 100_000
_LONGEST_KEY, _MOST_IN_A_KEY = 200, 3  # longer strings are documentation
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("+", "BINARY_ADD"), operator.add),
    **dict.fromkeys(("-", "BINARY_SUBTRACT"), operator.sub),
    **dict.fromkeys(("*", "BINARY_MULTIPLY"), operator.mul),
    **dict.fromkeys(("/", "//", "BINARY_TRUE_DIVIDE", "BINARY_FLOOR_DIVIDE"), lambda a, b: a / (b or 1)),
    **dict.fromkeys(("%", "BINARY_MODULO"), lambda a, b: a % (b or 1)),
}
_FOLLOWED_CALLS = ("len", "sum", "min", "max", "mean", "median")
_DISSECTS_TEXT = {"re", "fullmatch", "fnmatch", "hash", "hashlib", "digest", "hexdigest", "zlib", "crc32"}
_PLACEHOLDER = r"\{[^{}]*\}|%[-+ #.\d]*[a-z]"


def telling_lengths(growing: Sequence[str], holders: Iterable[Holder], code: Iterable[CodeType]) -> list[int]:
    """A list shows its length to more than `len`, as in `frames[50:]`. So it is tried at the numbers near it."""
    lists = {key: name for name in growing for key in re.findall(r"\w+", name) if key != "self"}
    known = [item for holder in holders for item in holder.saved.items() if type(item[1]) in (int, float)]
    users = [one for one in code if lists.keys() & {*one.co_names, *one.co_varnames, *one.co_freevars}]
    names = {name for one in users for name in (*one.co_names, *one.co_freevars)}
    numbers = {abs(value) for key, value in known if key in names and type(value) is int}
    numbers.update(number for one in users for number in _numbers(one, dict(reversed(known)), lists))
    return sorted({_LONG, *(number + step for number in numbers if 1 < number <= _LONGEST for step in (-1, 0, 1))})


def _numbers(code: CodeType, known: dict[Any, Any], lists: dict[str, str]) -> Iterator[int]:
    """That the code has or computes. One too large to try is refused, if it follows a use that could show a length."""
    stack: list[Any] = []  # numbers, and the names of everything else
    shown, line = "", code.co_firstlineno
    for step in instructions(code):
        kind, line = step.opname, getattr(step, "line_number", step.starts_line) or line
        arithmetic = _ARITHMETIC.get(step.argrepr.rstrip("=") if kind == "BINARY_OP" else kind)
        if kind in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack += [step.argval.start, step.argval.stop] if type(step.argval) is slice else [step.argval]
        elif kind.startswith("LOAD"):
            del stack[len(stack) - (kind in ("LOAD_ATTR", "LOAD_METHOD")) :]
            stack += [known.get(name, name) for name in (step.argval if type(step.argval) is tuple else [step.argval])]
        elif arithmetic:
            operands = [value for value in stack[-2:] if type(value) in (int, float)]
            shown = shown or next((value for value in stack[-2:] if type(value) is str and value in lists), "")
            stack[-2:] = [int(arithmetic(*operands)) if len(operands) == 2 and abs(sum(operands)) < 2**63 else None]
        elif kind.startswith("CALL") and stack[-2:-1] == ["int"] and type(stack[-1]) in (int, float):
            stack[-2:] = [int(min(abs(stack[-1]), 2**63))]
        elif kind == "STORE_FAST" and stack and type(stack[-1]) is int:
            known[step.argval] = stack.pop()
        elif kind not in ("UNARY_NEGATIVE", "PUSH_NULL", "EXTENDED_ARG", "PRECALL"):
            for before, value in zip([None, *stack], stack):
                if type(value) is str and value in lists and before not in _FOLLOWED_CALLS and kind != "STORE_ATTR":
                    shown = value
            if shown and any(type(value) is int and _LONGEST < abs(value) < 2**62 for value in stack):
                raise Reaches(Influence(f"the length of {lists[shown]}", Location(code.co_filename, line)))
            stack.clear()
        yield from (abs(value) for value in stack[-2:] if type(value) is int)


def dissects_text(writer: CodeType, code: Iterable[CodeType]) -> bool:
    """No spellings can be named for a pattern or a hash. A library's are taken to be for its own strings."""
    own = (one for one in code if one is writer or not is_installed(one.co_filename))
    return any(_DISSECTS_TEXT.intersection(one.co_names) for one in own)


def telling_spellings(
    writer: CodeType, holders: Sequence[Holder], code: Iterable[CodeType], is_moving: Callable[[Holder], bool]
) -> list[tuple[str, ...]]:
    """`f"step{n}"` is a plain string. So n is written as each number that follows "step" in the model's strings."""
    names = {*writer.co_names, *writer.co_freevars}
    named = [value for holder in holders for key, value in holder.saved.items() if type(key) is str and key in names]
    templates = _strings([*writer.co_consts, *(value for value in named if type(value) is str)])
    words = tuple({word for text in templates for word in re.split(_PLACEHOLDER, text) if word})
    constants = _strings(value for one in code for value in one.co_consts)
    # What grows by itself has entries that are all alike.
    held = _strings(item for holder in holders for item in list(holder.saved.items())[-2 if is_moving(holder) else 0 :])
    alone = constants | held if any(re.fullmatch(_PLACEHOLDER, text) for text in templates) else constants
    found: set[tuple[str, ...]] = {("9999999",)}
    found.update((prefix + text,) for text in alone if text.isdecimal() for prefix in ("", "1"))  # for endswith("00")
    for text in constants | held:
        for pattern in (r"[0-9]+", r"[0-9]+\.[0-9]+"):
            numbers = list(re.finditer(pattern, text))
            for place, number in enumerate(numbers):
                is_beside = text.endswith(words, 0, number.start()) or text.startswith(words, number.end())
                if is_beside and len(text) <= _LONGEST_KEY:
                    found.add(tuple(one[0] for one in numbers[place : place + _MOST_IN_A_KEY]))
    return sorted(found)


def _strings(values: Iterable[Any]) -> set[str]:
    flat = [item for value in values for item in (value if type(value) in (tuple, frozenset) else [value])]
    return {item for item in flat if type(item) is str}
