"""Keeps the last engines on disk. Even with every timing known, the builder takes seconds over a large model."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch

from .. import _trt
from .._base import cache
from .._base.trees import map_leaves
from .._ir.graph import Graph, Value
from .._ir.ports import Input
from .._runtime.engine import Engine

MOST_BYTES = 1 << 30


def graph_digest(graph: Graph) -> str:
    return _digest(_graph_parts(graph))


def fingerprint(graph_digest: str, inputs: Sequence[Input], network: Any, setting: object) -> str:
    """Covers all that an engine depends on, unless a user's converter had a hand in the network."""
    return _digest((_SOURCES, setting, inputs, graph_digest, *_network_parts(network)))


def fingerprint_of_tensors(graph: Graph, network: Any, setting: object) -> str:
    """Covers what each of the network's tensors holds, and no more, so it may outlive an upgrade or a change of GPU."""
    return _digest((setting, graph_digest(graph), *_network_parts(network)))


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part).encode() + b"\0")
    return digest.hexdigest()


def saved_or_built(key: str, build: Callable[[], Any]) -> Any:
    """A file that is damaged, cannot be written, or holds an engine that TensorRT no longer loads is no error."""
    path = cache.folder("engines") / f"{key}.engine"
    if (saved := cache.read_checked(path)) and _loads(saved):
        with contextlib.suppress(OSError):
            os.utime(path)
        return saved
    plan = build()
    with contextlib.suppress(OSError):
        if memoryview(plan).nbytes <= MOST_BYTES // 2:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # engines hold the user's weights
            cache.write_checked(path, plan)
            _drop_the_least_used(path.parent)
    return plan


def _loads(saved: Any) -> bool:
    """The key cannot cover all that TensorRT checks, such as the driver, or a patched library with the same version."""
    if not _trt.has_gpu():
        return True
    try:
        with _trt.muted():
            Engine(saved).load()
    except RuntimeError:
        return False
    return True


def _drop_the_least_used(folder: Path) -> None:
    total = 0
    for path in sorted(folder.glob("*.engine"), key=lambda path: -path.stat().st_mtime_ns):
        total += path.stat().st_size
        if total > MOST_BYTES:
            path.unlink()


def _graph_parts(graph: Graph) -> Iterator[object]:
    numbers: dict[Value, int] = {}

    def described(value: Value) -> object:
        is_new = value not in numbers
        contents = _contents(value.constant) if is_new and value.constant is not None else None
        return numbers.setdefault(value, len(numbers)), value.shape, value.dtype, contents

    yield map_leaves(Value, described, graph.inputs)
    for node in graph.nodes:
        yield str(node.op), node.precision, map_leaves(Value, described, (node.args, node.kwargs, node.outputs))
    yield map_leaves(Value, described, graph.outputs)


def _contents(tensor: torch.Tensor) -> str:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()).view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data if flat.numel() else b"").hexdigest()


def _network_parts(network: Any) -> Iterator[object]:
    """The layers tell apart the routes that one graph can take."""
    for layer in _trt.layers_of(network):
        yield layer.name, _trt.layer_type(layer)
    yield [network.get_output(index).name for index in range(network.num_outputs)]


def _source_digest() -> str:
    """A correction to a converter must not be hidden by an engine from before it."""
    core = Path(__file__).resolve().parents[1]
    sources = sorted({*core.rglob("*.py"), *core.with_name("converters").rglob("*.py")})  # the second in a checkout
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


_SOURCES = _source_digest()  # now, since an upgrade may replace the files under a running program
