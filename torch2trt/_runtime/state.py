"""The tensors that a converted model keeps from call to call.

They are the engine's last inputs, and like any written input get their new values once a call has passed its checks.
So a call that raises changes nothing, no result shares their memory, and their addresses suit a CUDA graph.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch

from .._base.errors import tensor_text
from .._ir.signature import Signature
from .aliases import Aliases

_NOT_IN_A_GRAPH = (
    "In PyTorch this model's state shares its memory with an input or a result, so a write to that changes the state. "
    "The replays of a CUDA graph cannot follow such writes. Have the model keep or return a clone()."
)


class State:
    def __init__(self, values: Mapping[str, torch.Tensor], device: torch.device | None) -> None:
        """It takes copies. With no device they are on the CPU."""
        self.device = device or torch.device("cpu")
        self._lock = threading.Lock()
        self._tensors = _copies(values, self.device)
        self._aliases = Aliases(self._tensors)
        self._stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    def step(self, signature: Signature, run: Callable[..., Any], arguments: Sequence[Any], *options: Any) -> Any:
        """`run` takes a call's arguments with the state after them, as an executor does."""
        with self._turn():
            arguments = [*arguments, *self._tensors.values()]
            if not signature.aliases:
                return run(arguments, *options)
            if self._is_captured():
                raise ValueError(f"{_NOT_IN_A_GRAPH}\nIt is kept {next(iter(signature.aliases.values()))['where']}")
            return self._aliases.step(signature, run, arguments, *options)

    def read(self, device: torch.device | None = None) -> dict[str, torch.Tensor]:
        """Copies, of one moment between calls."""
        with self._turn():
            self._aliases.catch_up()
            return _copies(self._tensors, device or self.device)

    def write(self, values: Mapping[str, torch.Tensor]) -> None:
        """Of values that fit."""
        with self._turn(), torch.no_grad():
            for name, value in _copies(values, self.device).items():
                self._tensors[name].copy_(value)
            self._aliases.forget(values)

    def _is_captured(self) -> bool:
        return self._stream is not None and torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """After every earlier use, in whichever thread and on whichever stream."""
        with self._lock:
            if self._stream is not None:
                stream = torch.cuda.current_stream(self.device)
                if stream != self._stream and not self._is_captured():
                    stream.wait_stream(self._stream)
                    for tensor in (*self._tensors.values(), *self._aliases.tensors()):
                        tensor.record_stream(stream)
                    self._stream = stream
            yield


def check_fit(values: Mapping[str, torch.Tensor], state: Mapping[str, torch.Tensor]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"The state must be a dict of tensors, as get_state() gives, not a {type(values).__name__}.")
    for name, value in values.items():
        if name not in state:
            raise ValueError(f"The state has no tensor named {name!r}. It has {list(state)}.")
        wanted = tensor_text(state[name].dtype, state[name].shape)
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"The state's {name} must be a tensor, {wanted}, not a {type(value).__name__}.")
        if (given := tensor_text(value.dtype, value.shape)) != wanted:
            raise ValueError(f"The state's {name} must be {wanted}, not {given}.")


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Row-major. NumPy lacks some of torch's dtypes."""
    return bytes(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())


def _copies(values: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    with torch.inference_mode(False):  # or only calls in that mode could write to them
        return {
            name: x.detach().to(device, copy=True, memory_format=torch.contiguous_format) for name, x in values.items()
        }
