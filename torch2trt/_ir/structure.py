"""How a model's tensors are nested in its arguments or its result."""

from __future__ import annotations

import collections
import functools
import itertools
from dataclasses import dataclass, is_dataclass
from dataclasses import fields as dataclass_fields
from typing import Any, Dict, Iterator, Sequence, Tuple

import torch

from .._base.capacity import MOST_ITEMS, MOST_LEVELS, OverCapacity
from . import records

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple}
_PLACE_OF_KEYS = {"dict": 2, "record": 2, "named": 3, "dataclass": 3}
Keys = Dict[int, Tuple[str, ...]]  # by each tensor's number, the dict keys and fields that lead to it


class NotRepresentable(TypeError):
    def __init__(self, path: str, value: object) -> None:
        super().__init__(path)
        self.path, self.value = path, value


@dataclass(frozen=True)
class Structure:
    """`tree` is made of lists, so that it can be saved as it is:

    ["tensor", index], ["constant", value], ["any"], ["list" or "tuple", items], ["named", items, name, fields],
    ["dict", items, keys], ["record", items, keys, fields] and ["dataclass", items, name, fields]. Tensors are numbered
    depth first with dict keys sorted, as in NVIDIA's torch2trt.
    """

    tree: list[Any]

    @staticmethod
    def of(value: Any, path: str) -> tuple[Structure, list[torch.Tensor]]:
        """The structure of `value`, and its tensors."""
        tensors: list[torch.Tensor] = []
        root, count = path, itertools.count(1)

        def walk(item: Any, path: str, level: int) -> list[Any]:
            check_extent(root, level, next(count))
            if isinstance(item, torch.Tensor):
                tensors.append(item)
                return ["tensor", len(tensors) - 1]
            if isinstance(item, dict) and all(type(key) in _PLAIN for key in item):
                in_order = sorted(item, key=lambda key: (str(key) if isinstance(key, str) else "", _rank(key)))
                trees = {key: walk(item[key], f"{path}[{key!r}]", level + 1) for key in in_order}
                entries = [trees[key] for key in item], list(item)
                if is_dataclass(item):
                    return ["record", *entries, [field.name for field in dataclass_fields(item)]]
                return ["dict", *entries]
            if is_dataclass(item) and not isinstance(item, type):
                members = records.attributes(item)
                items = [walk(value, f"{path}.{name}", level + 1) for name, value in members.items()]
                return ["dataclass", items, records.name_of(type(item)), list(members)]
            if isinstance(item, (list, tuple)):
                items = [walk(value, f"{path}[{index}]", level + 1) for index, value in enumerate(item)]
                if fields := _field_names(item):
                    return ["named", items, type(item).__name__, fields]
                return ["list" if isinstance(item, list) else "tuple", items]
            if type(item) in _PLAIN:
                return ["constant", item]
            raise NotRepresentable(path, item)

        structure, found = Structure(walk(value, path, 0)), tensors.copy()
        tensors.clear()  # `walk` refers to itself, and so would keep them until the next garbage collection
        return structure, found

    @staticmethod
    def from_schema(schema: Any) -> Structure:
        def walk(item: Any) -> list[Any]:
            if isinstance(item, dict):
                return ["dict", [walk(value) for value in item.values()], list(item)]
            if isinstance(item, (list, tuple)):
                return ["list" if isinstance(item, list) else "tuple", [walk(value) for value in item]]
            return ["any"] if item is None else ["tensor", item]

        return Structure(walk(schema))

    def schema(self) -> Any:
        """The same nesting with each tensor's index in its place, and None for everything else."""
        return _build(self.tree, None)

    def keys(self) -> Keys:
        """In the order that the value has its tensors in, with no dict sorted."""
        return dict(_keys(self.tree, ()))

    def unflatten(self, tensors: Sequence[Any]) -> Any:
        return _build(self.tree, tensors)

    def flatten(self, value: Any, path: str, check_constants: bool = True) -> list[Any]:
        """What `value` has in each tensor's place. Raises where it is nested differently."""
        found = dict(_match(self.tree, value, path, check_constants))
        return [found[index] for index in range(len(found))]


def check_extent(subject: str, level: int, count: int) -> None:
    """For a walk that has come to its `count`th item, inside `level` containers."""
    if level > MOST_LEVELS:
        raise OverCapacity(
            f"The nesting of {subject} is more than {MOST_LEVELS} levels deep, which is the limit, or a container "
            "holds itself. Use a flatter list or dict."
        )
    if count > MOST_ITEMS:
        raise OverCapacity(
            f"There are more than {MOST_ITEMS:,} items in {subject}, which is the limit. Put the values in a tensor."
        )


def _rank(key: object) -> float:
    return key if isinstance(key, (int, float)) else 0


def _field_names(item: Any) -> list[str]:
    if type(item).__module__ == "torch.return_types":
        # These have no _fields, but a slot for each field, in order.
        return [name for name, slot in vars(type(item)).items() if type(slot).__name__ == "member_descriptor"]
    return list(getattr(item, "_fields", ()))


@functools.lru_cache(maxsize=None)
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _keys(tree: list[Any], outer: tuple[str, ...]) -> Iterator[tuple[int, tuple[str, ...]]]:
    kind = tree[0]
    if kind == "tensor":
        yield tree[1], outer
    elif kind not in ("constant", "any"):
        for place, item in enumerate(tree[1]):
            yield from _keys(item, outer if kind in _SEQUENCES else (*outer, str(tree[_PLACE_OF_KEYS[kind]][place])))


def _build(tree: list[Any], tensors: Sequence[Any] | None) -> Any:
    kind = tree[0]
    if kind == "tensor":
        return tree[1] if tensors is None else tensors[tree[1]]
    if kind in ("constant", "any"):
        return tree[1] if kind == "constant" and tensors is not None else None
    items = [_build(item, tensors) for item in tree[1]]
    if kind == "record" and tensors is not None:
        return records.Record(zip(tree[2], items), tree[3])
    if kind in ("dict", "record"):
        return dict(zip(tree[2], items))
    if kind == "dataclass":
        return dict(zip(tree[3], items)) if tensors is None else records.dataclass_instance(tree[2], tree[3], items)
    if kind == "named" and tensors is not None:
        return named_tuple(tree[2], tuple(tree[3]))(*items)
    return _SEQUENCES.get(kind, tuple)(items)


def _match(tree: list[Any], value: Any, path: str, check_constants: bool) -> Iterator[tuple[int, Any]]:
    kind = tree[0]
    if kind == "tensor":
        yield tree[1], value
    elif kind == "constant":
        if check_constants and (type(value) is not type(tree[1]) or value != tree[1]):
            raise ValueError(
                f"{path} was {tree[1]!r} at conversion and is built into the engine, but this call gives "
                f"{_describe(value)}. Convert again with the new value, or make it a tensor."
            )
    elif kind == "dataclass":
        members = records.attributes(value) if is_dataclass(value) else value if isinstance(value, dict) else {}
        if members.keys() != set(tree[3]):
            raise ValueError(f"{path} must be a dataclass with the fields {tree[3]}, not {_describe(value)}.")
        for name, item in zip(tree[3], tree[1]):
            yield from _match(item, members[name], f"{path}.{name}", check_constants)
    elif kind in ("dict", "record"):
        if not isinstance(value, dict) or value.keys() != set(tree[2]):
            raise ValueError(f"{path} must be a dict with the keys {tree[2]}, not {_describe(value)}.")
        for key, item in zip(tree[2], tree[1]):
            yield from _match(item, value[key], f"{path}[{key!r}]", check_constants)
    elif kind != "any":
        if not isinstance(value, (list, tuple)) or len(value) != len(tree[1]):
            raise ValueError(f"{path} must be a list or tuple of length {len(tree[1])}, not {_describe(value)}.")
        for index, item in enumerate(tree[1]):
            yield from _match(item, value[index], f"{path}[{index}]", check_constants)


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (list, tuple)):
        return f"one of length {len(value)}"
    return repr(value) if type(value) in _PLAIN else f"a {type(value).__name__}"
