"""Finds the model's weights in a training checkpoint, which may hold several sets of them."""

from __future__ import annotations

import re
import shlex
from collections import deque
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import torch

from .outcome import Failure

State = Mapping[str, Any]
_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_AVERAGED = re.compile(r"(?i:(?<![a-z])(ema|swa)(?![a-z]))|E(MA|ma)|(?i:shadow|averaged_model)")
_AVERAGE_COUNT = "n_averaged"  # AveragedModel's own buffer
_MOST_LEVELS = 6
KEYS_SHOWN = 5


def chosen(saved: Any, key: str | None, own: State, path: Path) -> Any:
    """A state dict or a whole module. Without `key`, the file must leave no doubt."""
    if key is not None:
        saved = _at(saved, key, own, path)
    place, found = _unwrapped(saved, key or "")
    sets = dict(_sets_in(saved, key or "", own))
    has_weights = isinstance(found, torch.nn.Module) or _is_state(found)
    usual = as_named_in(own, found) if has_weights else {}
    if usual.keys() & own.keys():
        sets = {place: usual, **{name: state for name, state in sets.items() if not _is_equal(state, usual)}}
    if len(sets) > 1:
        raise Failure(
            f"{path} holds several sets of weights: {listed([name or 'its top level' for name in sets])}. "
            f"Choose one, as in {_option(next(name for name in sets if name))}."
        )
    others = [name for name, state in sets.items() if state and name != place]
    if has_weights and not others:
        return found
    if not (others or isinstance(found, Mapping)):
        raise Failure(f"{path} holds a {type(found).__name__}{f' under {place}' if place else ''}, not a state dict.")
    raise Failure(
        f"{path} has no state dict of this model {f'under {place}' if place else 'where one is usually kept'}. "
        f"It has {listed(list(_parts(found)))}."
        + "".join(f" To take the weights under {name}, pass {_option(name)}." for name in others)
    )


def as_named_in(own: State, found: Any) -> State:
    """Without prefixes such as DataParallel's `module.` and torch.compile's `_orig_mod.`, if that gives those names."""
    state: State = found.state_dict() if isinstance(found, torch.nn.Module) else found
    bare = {key: value for key, value in state.items() if key != _AVERAGE_COUNT or key in own}
    while not bare.keys() & own.keys():
        groups = _by_prefix(bare)
        if len(groups) != 1 or len(inner := next(iter(groups.values()))) != len(bare):
            return state
        bare = inner
    return state if bare.keys() == state.keys() else bare  # the original has the versions of its modules


def listed(keys: Sequence[object]) -> str:
    more = f" and {len(keys) - KEYS_SHOWN} more" if len(keys) > KEYS_SHOWN else ""
    return ", ".join(map(str, keys[:KEYS_SHOWN])) + more or "no keys"


def _option(name: str) -> str:
    return f"--weights-key{'=' if name.startswith('-') else ' '}{shlex.quote(name)}"


def _is_state(value: Any) -> bool:
    is_named = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return is_named and any(map(torch.is_tensor, value.values()))


def _unwrapped(saved: Any, place: str) -> tuple[str, Any]:
    for _ in range(_MOST_LEVELS):
        names = [name for name in _WRAPPERS if isinstance(saved, Mapping) and _may_hold_weights(saved.get(name))]
        if not names:
            break
        place, saved = _joined(place, names[0]), saved[names[0]]
    return place, saved


def _may_hold_weights(value: Any) -> bool:
    return isinstance(value, (Mapping, torch.nn.Module))


def _joined(place: str, name: str) -> str:
    return f"{place}.{name}" if place else name


def _by_prefix(state: Mapping[Any, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        first, _, rest = str(key).partition(".")
        if rest:
            groups.setdefault(first, {})[rest] = value
    return groups


def _parts(value: Any) -> dict[str, Any]:
    """What a key can lead to from here: an entry, a submodule, or the entries that share a prefix."""
    if isinstance(value, torch.nn.Module):
        return dict(value.named_children())
    if isinstance(value, (list, tuple)):
        return {str(index): item for index, item in enumerate(value) if _may_hold_weights(item)}
    if isinstance(value, Mapping):
        return {**_by_prefix(value), **{str(key): item for key, item in value.items()}}
    return {}


def _at(saved: Any, key: str, own: State, path: Path) -> Any:
    value, rest = saved, key
    while rest not in (parts := _parts(value)):
        first, _, rest = rest.partition(".")
        if first not in parts or not rest:
            names = [name for name, _ in _sets_in(saved, "", own) if name] or list(_parts(saved))
            raise Failure(f"{path} has nothing under --weights-key {shlex.quote(key)}. It has {listed(names)}.")
        value = parts[first]
    return parts[rest]


def _sets_in(saved: Any, start: str, own: State) -> Iterator[tuple[str, State]]:
    """Each set that fits the model. An average that is kept in a form of its own is given with no weights."""
    waiting, seen = deque([(start, saved, 0)]), {}
    averages, fitting = [], []
    while waiting:
        place, value, level = waiting.popleft()
        if level > _MOST_LEVELS or id(value) in seen or torch.is_tensor(value):
            continue
        seen[id(value)] = value
        is_module = isinstance(value, torch.nn.Module)
        state = as_named_in(own, value) if is_module or _is_state(value) else {}
        if _fits(state, own):
            fitting.append(place)
            yield place, state
        elif not state.keys() & own.keys():
            for name, part in _parts(value).items():
                if name.startswith("optim"):  # its moments may be named like the weights, but it may keep an average
                    averages += _averages_in(part, _joined(place, name))
                else:
                    averages += [_joined(place, name)] * _is_an_average(name, part)
                    waiting.append((_joined(place, name), part, level + 1))
    for name in averages:
        if not any(f"{other}.".startswith(f"{name}.") or name.startswith(f"{other}.") for other in fitting):
            fitting.append(name)
            yield name, {}


def _averages_in(optimizers: Any, place: str) -> list[str]:
    is_a_list = isinstance(optimizers, (list, tuple))
    each = {_joined(place, name): one for name, one in _parts(optimizers).items()} if is_a_list else {place: optimizers}
    entries = ((_joined(own, name), name, part) for own, one in each.items() for name, part in _parts(one).items())
    return [whole for whole, name, part in entries if _is_an_average(name, part)]


def _is_an_average(name: str, part: Any) -> bool:
    return bool(_AVERAGED.search(name) and _has_tensors(part))


def _has_tensors(value: Any, level: int = 0) -> bool:
    """With axes, unlike a running loss."""
    if isinstance(value, torch.nn.Module) or (torch.is_tensor(value) and value.ndim and level):
        return True
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return level < 2 and any(_has_tensors(item, level + 1) for item in items)


def _fits(state: State, own: State) -> bool:
    """An average may leave buffers out, so it need not have every key."""
    return bool(state) and all(key in own and _has_shape_of(value, own[key]) for key, value in state.items())


def _has_shape_of(value: Any, own: Any) -> bool:
    is_lazy = any(torch.nn.parameter.is_lazy(x) for x in (value, own))
    return is_lazy or getattr(value, "shape", None) == getattr(own, "shape", None)


def _is_equal(state: State, other: State) -> bool:
    tensors = [(value, other.get(key)) for key, value in state.items() if torch.is_tensor(value)]
    return bool(tensors) and all(torch.is_tensor(b) and a.dtype == b.dtype and torch.equal(a, b) for a, b in tensors)
