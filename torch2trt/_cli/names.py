"""Which tensor a name is for. The function numbers a dict's tensors by sorted keys, an order that nobody types."""

from __future__ import annotations

import argparse
from typing import Any, Dict, Iterator, Sequence

from .._base.errors import warn_caller
from .._driver.arguments import read_samples
from .._ir.structure import Structure
from .._tools.entrance import options_for

Keys = Dict[int, Any]  # for each tensor's number its key in a dict, or None; in the order that the user knows


def keys_of(structure: Structure) -> Keys:
    def walk(tree: list[Any], key: Any) -> Iterator[tuple[int, Any]]:
        if tree[0] == "tensor":
            yield tree[1], key
        elif tree[0] not in ("constant", "any"):
            for place, item in enumerate(tree[1]):
                yield from walk(item, tree[2][place] if tree[0] in ("dict", "record") else None)

    return dict(walk(structure.tree, None))


def keys_of_inputs(options: argparse.Namespace, inputs: Any) -> Keys:
    """In the order of the shapes, or with none in the file's."""
    keys = keys_of(read_samples(inputs)[0])
    typed = [port.name for port in (options.profile[0] if options.profile else options.shape)]
    if set(typed) == set(keys.values()):
        return dict(sorted(keys.items(), key=lambda pair: typed.index(pair[1])))
    return dict(sorted(keys.items())) if typed else keys


def of_outputs(names: Sequence[str] | None, model: Any, inputs: Any) -> Sequence[str] | None:
    """The model is captured to see its result, since a plain call could change its state."""
    if not names or len(names) == 1:
        return names
    options = options_for(model, inputs, {})

    from .._driver.opening import opened

    with opened(model, inputs, options, builds=False) as request:
        structure = request.captured.output_structure
    return assigned(names, keys_of(structure), "--output-names") if structure else names


def assigned(names: Sequence[str] | None, keys: Keys, option: str) -> Sequence[str] | None:
    """In the function's order. A name that is one tensor's key goes to that tensor, and the rest go in turn."""
    if not names or len(names) == 1 or not len(names) == len(set(names)) == len(keys):
        return names  # the conversion says what is wrong with them
    every = list(keys.values())
    own = {number: key for number, key in keys.items() if key in names and every.count(key) == 1}
    others = dict(zip((n for n in keys if n not in own), (name for name in names if name not in own.values())))
    renamed = [f"{name} to {keys[number]!r}" for number, name in others.items() if keys[number] is not None]
    if len(renamed) > 1:
        warn_caller(f"{option} gives {', '.join(renamed)}.")
    return [{**own, **others}[number] for number in range(len(names))]
