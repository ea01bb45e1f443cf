"""What `len`, `min`, `int` and their kin do in a trace. The real ones would freeze a size."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import threading
from functools import partial
from types import CodeType
from typing import Any, Callable, Iterable, Iterator

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ..._ir.sizes import Size
from ..isolation.model_code import instructions
from ..locations import is_installed
from ..numbers import Number, followed, reads_a_tensor
from ..rewiring import calls_rewired
from .disguise import PLAIN_KINDS
from .float_sizes import applied
from .guards import counterexamples
from .symbols import Symbols, frozen

_NUMBERS = torch.SymInt, torch.SymFloat
_KINDS = {int: int, torch.SymInt: int, float: float, torch.SymFloat: float}
_ROUNDINGS = {int: "trunc", round: "round", math.trunc: "trunc"}


class _Trace(threading.local):
    symbols: Any = None  # in every other thread, and after the trace
    stand_ins: dict[Any, Any]


_trace = _Trace()


@contextlib.contextmanager
def python_followed(symbols: Symbols, code_run: Iterable[Any], only_types: bool) -> Iterator[None]:
    """A question about a size's type leaves no guard that would call for a second trace, so the first follows it."""
    if only_types:
        code_run = [(code, namespace) for code, namespace in code_run if _asks_for_types(code)]
    try:
        _trace.symbols, _trace.stand_ins = symbols, _FOR_TYPES if only_types else _STAND_INS
        with calls_rewired(code_run, _trace.stand_ins):
            yield
    finally:
        _trace.symbols = None


def _asks_for_types(code: CodeType) -> bool:
    if any(kind.__name__ in code.co_names for kind in PLAIN_KINDS):
        return True
    return "type" in code.co_names and any(s.opname == "LOAD_GLOBAL" and s.argval == "type" for s in instructions(code))


def _stand_in(real: Any, follow: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if _trace.symbols is None or not args:
            return real(*args, **kwargs)
        is_of_values = reads_a_tensor(real, args) or any(type(one) is Number for one in args)
        return (followed if is_of_values else follow)(real, *args, **kwargs)

    return call


def _is_settled(question: Callable[[], object]) -> bool:
    """Whether it has one answer throughout the range. A plain number is then better, since any code can take it."""
    with _trace.symbols.questions_set_aside() as guards:
        question()
    return not any(counterexamples(guard.test, _trace.symbols.ranges)[0] for guard in guards.values())


def _plain_if_fixed(number: Any) -> Any:
    plain = partial(frozen, number)
    return plain() if _is_settled(plain) else number


def _len(real: Any, x: Any) -> Any:
    return _plain_if_fixed(x.shape[0]) if type(x) is FakeTensor and x.ndim else real(x)


def _extreme(beats: Any, symbolic: Any, real: Any, *args: Any, **options: Any) -> Any:
    if options.get("key") is not None:
        return real(*args, **options)
    items = [item for item in args[0]] if len(args) == 1 else args  # noqa: C416, since `list` would ask for a length
    if not any(type(item) in _NUMBERS for item in items):
        return real(items, **options)
    best = items[0]
    for item in items[1:]:
        # Between an int and a float, the type of the result depends on which wins, so that stays a branch.
        is_alike = type(item) in _KINDS and _KINDS[type(item)] is _KINDS.get(type(best))
        is_open = is_alike and not _is_settled(partial(real, best, item))
        best = symbolic(best, item) if is_open else item if beats(item, best) else best
    return best


def _whole(real: Any, x: Any, /, *more: Any, **named: Any) -> Any:
    digits = named.get("ndigits", more[0] if more else None)
    if type(x) is torch.SymInt:  # torch's own `round` ignores digits
        return _plain_if_fixed(x) if digits is None or digits >= 0 else real(frozen(x), digits)
    if type(x) is not torch.SymFloat or real not in _ROUNDINGS:
        return real(x, *more, **named)
    if digits is not None or not isinstance(size := _trace.symbols.size(x), Size):
        return real(frozen(x), *more, **named)
    with _trace.symbols.questions_set_aside():
        traced = real(frozen(x))
    return _plain_if_fixed(_trace.symbols.opaque(Size(_ROUNDINGS[real], (size,)), traced))


def _abs(real: Any, x: Any) -> Any:
    return _STAND_INS[max](x, -x) if type(x) in _NUMBERS else real(x)


def _float(real: Any, x: Any) -> Any:
    return _plain_if_fixed(torch.sym_float(x)) if type(x) in _NUMBERS else real(x)


def _of_a_positive(real: Any, x: Any, *base: Any) -> Any:
    if type(x) not in _NUMBERS or not (x >= 0 if real is math.sqrt else x > 0):
        return real(frozen(x), *base)
    with _trace.symbols.questions_set_aside():
        result = applied(real, x, real(frozen(x)))
    return _plain_if_fixed(result / _of_a_positive(real, *base) if base else result)


def _isqrt(real: Any, x: Any) -> Any:
    """A double's root is exact enough for any size."""
    return _whole(int, _of_a_positive(math.sqrt, x)) if type(x) is torch.SymInt and x >= 0 else real(x)


def _fabs(real: Any, x: Any) -> Any:
    return _float(float, _abs(abs, x)) if type(x) in _NUMBERS else real(x)


def _divmod(real: Any, a: Any, b: Any) -> Any:
    return (a // b, a % b) if {type(a), type(b)} <= {int, torch.SymInt} else real(a, b)


def _pow(real: Any, x: Any, power: Any) -> Any:
    is_followed = type(x) in _NUMBERS and type(power) in (int, float) and x > 0
    return torch.sym_float(x) ** float(power) if is_followed else real(frozen(x), frozen(power))


def _isinstance(real: Any, x: Any, kinds: Any) -> bool:
    """A library that names `torch.SymInt` may take its own way for one."""
    if type(x) not in PLAIN_KINDS:
        return bool(real(x, kinds))
    is_library = is_installed(sys._getframe(2).f_code.co_filename)
    return bool(real(PLAIN_KINDS[type(x)](), kinds) or (is_library and real(x, kinds)))


def _type(real: Any, x: Any, *more: Any, **named: Any) -> Any:
    return torch.Tensor if type(x) is FakeTensor else PLAIN_KINDS.get(type(x)) or real(x, *more, **named)


def _map(real: Any, function: Any, *iterables: Any, **options: Any) -> Any:
    ours = next((ours for one, ours in _trace.stand_ins.items() if one is function), function)
    return real(ours, *iterables, **options)


_FOLLOWERS: dict[Any, Callable[..., Any]] = {
    len: _len,
    min: partial(_extreme, operator.lt, torch.sym_min),
    max: partial(_extreme, operator.gt, torch.sym_max),
    **dict.fromkeys((int, round, math.trunc, math.floor, math.ceil), _whole),
    abs: _abs,
    float: _float,
    **dict.fromkeys((math.sqrt, math.log, math.log2), _of_a_positive),
    math.pow: _pow,
    math.isqrt: _isqrt,
    math.fabs: _fabs,
    divmod: _divmod,
    **dict.fromkeys((math.exp, math.sin, math.cos, math.tanh), lambda real, x: real(x)),  # followed only for values
    isinstance: _isinstance,
    type: _type,
    map: _map,
}
_STAND_INS = {real: _stand_in(real, follow) for real, follow in _FOLLOWERS.items()}
_FOR_TYPES = {real: _STAND_INS[real] for real in (type, isinstance, map)}
