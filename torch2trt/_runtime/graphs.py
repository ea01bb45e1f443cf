"""Replays an engine's launches as one CUDA graph, where a call has the same addresses as earlier ones.

torch's allocator hands a loop the same few addresses again and again, so nothing needs to be copied. The driver is
called directly: torch's own graphs would also take over its random number generator during a capture.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Callable, Tuple

from . import cuda, threads

Addresses = Tuple[int, ...]

_MOST_GRAPHS, _COUNTED_CALLS = 16, 64
# Calls with the same addresses, of which the last is captured. A capture costs about what the larger number saves.
_FIRST_PATIENCE, _MOST_PATIENCE = 3, 12
_LONGEST_PAUSE = 2000  # calls between two looks at busy threads
_THREAD_LOCAL = 1
_KERNEL_NODE, _COPY_NODE, _FILL_NODE, _EMPTY_NODE = 0, 1, 2, 5
_DEVICE_MEMORY = 2


class Graphs:
    """The graphs of one execution context at its present shapes."""

    def __init__(self) -> None:
        self._graphs: dict[Addresses, _Graph] = {}
        self._retired: list[_Graph] = []
        self._calls: Counter[Addresses] = Counter()
        self._counted, self._patience = 0, _FIRST_PATIENCE
        self._pause = self._paused_for = 0
        self._is_capturable = True

    def forget(self) -> None:
        """Nothing is freed yet, since that would spoil a capture of the caller's."""
        self._retired += self._graphs.values()
        self._graphs.clear()
        self._calls.clear()
        self._counted = 0

    def replay(self, addresses: Addresses, stream: int) -> bool:
        """Returns False if the call is still to be enqueued. `stream` must not be capturing."""
        graph = self._graphs.get(addresses)
        return graph is not None and graph.launch(stream)

    def capture_if_due(self, addresses: Addresses, enqueue: Callable[[int], None], despite_threads: bool) -> None:
        """Counts a call that was not replayed. `enqueue` puts its work on the stream that it is given."""
        if self._paused_for:
            self._paused_for -= 1
            return
        if self._counted == _COUNTED_CALLS:  # so that many addresses in turn do not keep replacing each other's graphs
            self._calls.clear()
            self._counted = 0
        self._calls[addresses] += 1
        self._counted += 1
        if self._calls[addresses] < self._patience or not self._is_capturable:
            return
        with threads.held_back() as is_safe:
            if is_safe or despite_threads:
                del self._calls[addresses]
                self.capture(addresses, enqueue)
            else:
                self._pause = self._paused_for = min(2 * self._pause + 1, _LONGEST_PAUSE)

    def capture(self, addresses: Addresses, enqueue: Callable[[int], None]) -> None:
        if self._retired or len(self._graphs) >= _MOST_GRAPHS:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)  # for a program whose calls keep changing
            self._retired.clear()
        if len(self._graphs) >= _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        try:
            self._graphs[addresses] = _Graph(enqueue)
        except (RuntimeError, OSError, AttributeError):  # the last two: no driver library, or an old one
            self._is_capturable = False


class _Graph:
    def __init__(self, enqueue: Callable[[int], None]) -> None:
        self._handle = c_void_p()
        self._launch, self._destroy = cuda.library().cuGraphLaunch, cuda.library().cuGraphExecDestroy
        self._launch.argtypes = c_void_p, c_void_p
        stream, recording = cuda.OwnStream(), c_void_p()
        try:
            cuda.call("cuStreamBeginCapture_v2", stream.handle, _THREAD_LOCAL)
            try:
                enqueue(stream.address)
            finally:
                cuda.call("cuStreamEndCapture", stream.handle, byref(recording))
            if not all(map(_stays_on_the_device, _nodes(recording))):
                raise RuntimeError("the engine reads host memory, which may have changed by the time of a replay")
            cuda.call("cuGraphInstantiateWithFlags", byref(self._handle), recording, c_uint64(0))
        finally:
            if recording:
                cuda.library().cuGraphDestroy(recording)

    def launch(self, stream: int) -> bool:
        return not self._launch(self._handle, stream)

    def __del__(self) -> None:
        if self._handle:
            self._destroy(self._handle)  # the driver lets a launch finish first


def _nodes(graph: c_void_p) -> list[c_void_p]:
    count = c_size_t()
    cuda.call("cuGraphGetNodes", graph, None, byref(count))
    nodes = (c_void_p * count.value)()
    if count.value:
        cuda.call("cuGraphGetNodes", graph, nodes, byref(count))
    return list(map(c_void_p, nodes))


def _stays_on_the_device(node: c_void_p) -> bool:
    kind = c_int()
    cuda.call("cuGraphNodeGetType", node, byref(kind))
    if kind.value != _COPY_NODE:
        return kind.value in (_KERNEL_NODE, _FILL_NODE, _EMPTY_NODE)
    copy = _Copy()
    cuda.call("cuGraphMemcpyNodeGetParams", node, byref(copy))
    return bool(copy.source_memory == _DEVICE_MEMORY)


class _Copy(ctypes.Structure):
    """CUDA_MEMCPY3D."""

    _fields_ = (("source_position", c_size_t * 4), ("source_memory", c_int), ("rest", c_size_t * 20))
