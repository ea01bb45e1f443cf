"""Tells which of a model's objects keep state where a snapshot cannot look, such as in compiled code's own memory.

It goes by what is allowed. Any other object with memory of its own is opaque.
"""

from __future__ import annotations

import builtins
import functools
import hashlib
import io
import pickle
import queue
import re
import struct
import sys
import types
import weakref
from typing import Any

import numpy
import torch

from ..locations import is_standard
from .chance import StandIn, is_source
from .model_code import SHARED
from .raw_memory import RAW_KINDS

MEMOISED = type(functools.lru_cache(print))
MOST_ARRAY_BYTES = 1 << 26  # that a snapshot copies
# Their compiled types are immutable, are containers that a snapshot reads, or only make threads take turns.
_ALLOWED = (
    *("torch", "numpy", "collections", "_collections", "functools", "operator", "types", "typing", "_typing", "_abc"),
    *("re", "_struct", "datetime", "decimal", "zoneinfo", "weakref", "_weakref", "_thread", "_contextvars"),
)
_PYTHONS_TYPES = {one for module in (builtins, types) for one in vars(module).values() if isinstance(one, type)}
_PYTHONS_TYPES.add(weakref.ref)  # which names no package in older versions of Python
_CALCULATORS = ("torch", "numpy", "scipy", "cv2", "None")  # OpenCV's functions name no module
_NO_CALCULATION = re.compile("rand[nuS]|getTickCount|getCPUTickCount")
_TORCHS_NAMESPACES = re.compile("aten|prims?|profiler|mkldnn|_?quantized.*|torch(vision|audio|ao|2trt)")
_WORD = struct.calcsize("P")


def is_opaque(item: Any) -> bool:
    kind: Any = type(item)
    if kind is StandIn:  # which sees a text file's lines, and not its position
        return type(item.__wrapped__) is io.TextIOWrapper
    if kind is numpy.ndarray:
        return bool(item.nbytes > MOST_ARRAY_BYTES)
    if kind is torch.ScriptMethod:  # of a C++ class, and not of a script
        return ".torch.classes." in str(item.schema.arguments[0].type)
    if kind is functools.partial:
        return any(is_opaque(part) or is_source(part) for part in (item.func, *item.args, *item.keywords.values()))
    if is_extension_function(item):
        return True
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return not _is_function(item) and (is_opaque(item.__self__) or is_source(item.__self__))
    return _is_opaque_kind(kind) and not _is_function(item)


def is_extension_function(item: Any) -> bool:
    if not _is_function(item):
        return False
    module = str(item.__module__)
    if module.partition(".")[0] in _CALCULATORS:
        return module in ("cv2", "None") and bool(_NO_CALCULATION.match(item.__name__))
    file = getattr(sys.modules.get(module), "__file__", "") or ""
    return module not in sys.builtin_module_names and not is_standard(file)


def is_extension_op(function: Any) -> bool:
    """Of `torch.ops`. No trace or snapshot sees what its kernel keeps."""
    packet = function.overloadpacket if isinstance(function, torch._ops.OpOverload) else function
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_op and not _TORCHS_NAMESPACES.fullmatch(packet._qualified_op_name.partition("::")[0])


def state_of(item: Any) -> bytes | None:
    """A digest of its pickle. None if it does not tell its state."""
    if _is_function(item):  # whose pickle is its name
        return None
    digest = hashlib.sha256()
    try:
        pickle.dump(item, types.SimpleNamespace(write=digest.update), protocol=5)
    except Exception:  # an object refuses in its own way
        return None
    return digest.digest()


def _is_function(item: Any) -> bool:
    """A compiled one that is no method. pybind11 binds each to a record of its own."""
    if type(item) is not types.BuiltinFunctionType:
        return type(item).__name__ in ("cython_function_or_method", "fused_cython_function", "nb_func")
    owner = type(item.__self__)
    return owner in (types.ModuleType, type(None)) or owner.__name__ == "PyCapsule" or "_record" in owner.__name__


@functools.lru_cache(maxsize=1024)
def _is_opaque_kind(kind: type) -> bool:
    if issubclass(kind, (torch.nn.Module, queue.Queue, *RAW_KINDS)):
        return False
    if kind in (torch.ScriptObject, memoryview) or issubclass(kind, numpy.ndarray):
        return True
    if _package(kind) in SHARED:
        return not issubclass(kind, (type, BaseException))
    # pybind11 keeps the memory of all its classes in one base, which names no package.
    compiled = [base for base in kind.__mro__ if _has_memory_of_its_own(base) or _package(base) == "torch"]
    return bool(compiled) and not any(base in _PYTHONS_TYPES or _package(base) in _ALLOWED for base in compiled)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _has_memory_of_its_own(kind: Any) -> bool:
    """More than its base, its slots, a dict and a list of weak references need."""
    base, names = kind.__base__ or kind, vars(kind)
    members = [one for one in names.values() if type(one) is types.MemberDescriptorType]
    words = len(members) if "__slots__" in names else 0
    words += sum(getattr(kind, one) > 0 >= getattr(base, one) for one in ("__dictoffset__", "__weakrefoffset__"))
    return bool(kind.__basicsize__ > base.__basicsize__ + words * _WORD)
