"""Stand-ins for random generators, clocks and iterators. The model draws from copies, and each draw is seen."""

from __future__ import annotations

import ast
import contextlib
import copy
import ctypes
import datetime
import io
import itertools
import os
import pickle
import random
import secrets
import sys
import threading
import time
import timeit
import types
import uuid
from typing import Any, Callable, Collection, Iterator

import numpy.random
import torch

from ..patching import patched
from .model_code import STATE_ADVICE, Stopped, instructions, is_model_code
from .system_calls import CALENDARS, CLOCKS, TODAY, answers_the_model
from .time_limits import HeldClocks

_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, numpy.random.BitGenerator)
_DATES = (datetime, datetime.datetime, datetime.date)
_READINGS = {
    time: [*CLOCKS, *CALENDARS],
    timeit: ["default_timer"],
    os: ["urandom"],
    uuid: ["uuid1", "uuid4"],
    secrets: ["randbelow", "randbits", "choice"],
    torch.cuda: ["mem_get_info", "memory_allocated", "memory_reserved", "temperature", "utilization"],
}
_READING_NAMES = {
    id(getattr(module, name)): f"{module.__name__}.{name}()"
    for module, names in reversed(_READINGS.items())
    for name in names
}
_DEVICE_READINGS = {id(getattr(torch.cuda, name)) for name in _READINGS[torch.cuda]}
_C_CODE = (ctypes.CDLL, ctypes._CFuncPtr)  # type: ignore[attr-defined]
_NUMPY_ALIASES = {"ranf": "random_sample", "sample": "random_sample", "seed": "seed"}
_NUMPY_METHODS = {  # functions that only pass the call on to the global generator
    id(getattr(numpy.random, alias)): getattr(numpy.random.mtrand._rand, name) for alias, name in _NUMPY_ALIASES.items()
}
_MAKERS = {"Random": random, "SystemRandom": random, "RandomState": numpy.random}
_SETTERS = ("seed", "setstate", "set_state")


class Outside(str):
    """Names what is read from outside Python. What only a model's first call reads is a constant, like its weights."""


class Chance:
    """`on_draw` is given each value and the name of its source, and says what the model gets."""

    def __init__(self) -> None:
        self.on_draw: Callable[[Any, str], Any] = lambda value, source: value
        self.on_call: Callable[..., Any] = lambda function, *args, **kwargs: function(*args, **kwargs)
        self.last_source = ""
        self.clocks: HeldClocks | None = None
        self.seeded: set[int] = set()  # generators whose draws are the same on each call
        self._thread: int | None = None
        self._patches = contextlib.ExitStack()
        self._copies: dict[int, tuple[Any, Any]] = {}

    @contextlib.contextmanager
    def diverted(self) -> Iterator[None]:
        """Other threads get the real functions' results meanwhile."""
        names = {random: random.__all__, numpy.random: numpy.random.__all__, torch: ["manual_seed"], **_READINGS}
        found = ((module, name, getattr(module, name)) for module in names for name in names[module])
        stand_ins = [(module, name, StandIn(real, self)) for module, name, real in found if is_source(real)]
        with patched([(self, "_thread", threading.get_ident()), *stand_ins]), self._patches:
            yield

    def divert_classes(self, names: Collection[str]) -> None:
        """Only those that the model names, since a stand-in for a class cannot be inherited from."""
        for name, module in _MAKERS.items():
            if name in names and type(real := getattr(module, name)) is not StandIn:
                self._patches.enter_context(patched([(module, name, StandIn(real, self))]))

    @property
    def is_diverted(self) -> bool:
        return threading.get_ident() == self._thread

    def called(self, function: Any, args: Any, kwargs: Any, caller: types.FrameType) -> Any:
        function = _NUMPY_METHODS.get(id(function), function)
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "a C function")
        if isinstance(owner, _GENERATORS):
            value = getattr(self._copy_of(owner), name)(*args, **kwargs)
            if name in _SETTERS and any(seed is not None for seed in (*args, *kwargs.values())):
                self.seeded.add(id(owner))
            is_known = id(owner) in self.seeded or name in (*_SETTERS, "getstate", "get_state")
            return value if is_known else self._drew(value, f"the random number from {name}()")
        if name == "manual_seed":
            return torch.Generator().manual_seed(*args, **kwargs)
        value = self.on_call(function, *args, **kwargs)
        if not (is_model_code(caller.f_globals) or answers_the_model(caller)):
            return value
        if isinstance(function, _C_CODE) or id(function) in _DEVICE_READINGS:
            return value if value is None else self._drew(value, Outside(f"what {name}() gives"))
        if name == "default_rng" or name in _MAKERS:
            return value if any(seed is not None for seed in (*args, *kwargs.values())) else StandIn(value, self)
        if self.clocks and name in CLOCKS and id(function) in _READING_NAMES:
            return self._drew(*self.clocks.read(value, _READING_NAMES[id(function)]))
        is_reading = id(function) in _READING_NAMES or name in TODAY
        return self._drew(value, _READING_NAMES.get(id(function), f"datetime's {name}()")) if is_reading else value

    def advanced(self, iterator: Any, name: str) -> Any:
        if type(iterator) is not itertools.count:  # a copy of any other would share what it draws on
            raise Stopped(f"{name} is an iterator that each call advances, and an engine cannot keep it", STATE_ADVICE)
        return self._drew(next(self._copy_of(iterator)), f"next({name})")

    def _copy_of(self, item: Any) -> Any:
        if id(item) not in self._copies and not isinstance(item, random.SystemRandom):
            self._copies[id(item)] = item, _copied(item)
        return self._copies.get(id(item), (item, item))[1]

    def _drew(self, value: Any, source: str) -> Any:
        self.last_source = source
        return self.on_draw(value, source)


def _copied(item: Any) -> Any:
    if isinstance(item, _GENERATORS):
        return copy.deepcopy(item)
    return itertools.count(*ast.literal_eval(repr(item)[len("count") : -1] + ",)"))  # Python 3.14 does not copy it


def stood_for(item: Any) -> Any:
    return item.__wrapped__ if type(item) is StandIn else item


def is_a_generator(item: Any) -> bool:
    return issubclass(type(stood_for(item)), _GENERATORS)


def is_a_reading(item: Any, names: Collection[str]) -> bool:
    """A clock or its kin, or what has one by one of these names."""
    item = stood_for(item)
    if any(item is known for known in _DATES):
        return any(name in names for name in TODAY)
    if is_a_generator(item):
        return True
    return id(item) in _READING_NAMES or (item is time and any(name in names for name in _READINGS[time]))


def numpys_draws() -> Any:
    """It changes with each draw from the global generator."""
    return pickle.dumps(numpy.random.mtrand._rand.get_state(legacy=False))


def refuse_numpys_clock(code: types.CodeType) -> None:
    """A call of a compiled class is not seen, and a stand-in for this one would be no dtype."""
    if "datetime64" in code.co_names:
        words = [step.argval for step in instructions(code) if step.opname.startswith("LOAD_")]
        if any(name == "datetime64" and argument in TODAY for name, argument in zip(words, words[1:])):
            raise Stopped("numpy.datetime64 reads the clock", "Use datetime.datetime.now(), or pass the time in.")


def is_source(item: Any) -> bool:
    kind = type(item)
    if kind in (types.MethodType, types.BuiltinMethodType) or kind.__name__ == "cython_function_or_method":
        owner = getattr(item, "__self__", None)
        if issubclass(type(owner), _GENERATORS) or any(owner is dates for dates in _DATES[1:]):
            return True
    if id(item) in _READING_NAMES or id(item) in _NUMPY_METHODS or issubclass(kind, (*_GENERATORS, *_C_CODE)):
        return True
    if any(item is known for known in (*_DATES, numpy.random.default_rng, torch.manual_seed)):
        return kind is not StandIn
    if kind is io.TextIOWrapper:
        return getattr(item, "mode", "") == "r"
    is_native = kind.__module__ in ("builtins", "itertools", "_csv")  # the state of others is in their attributes
    return is_native and hasattr(kind, "__next__")


class StandIn:
    """It is the real thing to other threads, and to whoever keeps it after the run."""

    def __init__(self, real: Any, chance: Chance, name: str = "") -> None:
        vars(self).update(__wrapped__=real, _chance=chance, _name=name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "__wrapped__"), name)
        return StandIn(value, self._chance) if self._chance.is_diverted and is_source(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._chance.is_diverted:
            return self._chance.called(self.__wrapped__, args, kwargs, sys._getframe(1))
        return self.__wrapped__(*args, **kwargs)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return (
            self._chance.advanced(self.__wrapped__, self._name) if self._chance.is_diverted else next(self.__wrapped__)
        )

    def __instancecheck__(self, item: object) -> bool:
        return isinstance(item, self.__wrapped__)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)
