"""What a converted module accepts and returns. The engine and the reference evaluator share these checks."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from typing import Any, Mapping, Sequence

import torch

from .._base.errors import dtype_name
from .dtypes import as_real, beyond_int32, from_real
from .empty_calls import EmptyCalls, shapes_at
from .limits import Limit
from .ports import Input, Output, axis_lengths, profile_count
from .safe_indices import SafeIndices
from .sizes import Condition, axis_name, evaluate, from_lists, to_lists
from .structure import Structure

INDEX_OUTPUT = "indices_out_of_range"
LENGTHS_OUTPUT = "output_lengths"
OVERFLOW_OUTPUT = "int64_magnitudes"
# The magnitudes are float32 estimates, so leave room for their rounding.
OVERFLOW_THRESHOLD = 2.0**31 - 2.0**10
_STATE_ADVICE = (
    "Earlier calls left it in the state, and reset_state() starts afresh. To make room for such values, call the model "
    "until its state has them, and convert it then."
)


@dataclass
class Signature:
    inputs: list[Input]
    outputs: list[Output]
    input_structure: Structure
    output_structure: Structure
    conditions: list[Condition] = field(default_factory=list)
    overflow_sites: list[str] = field(default_factory=list)  # one for each element of OVERFLOW_OUTPUT
    index_sites: list[str] = field(default_factory=list)  # one for each element of INDEX_OUTPUT
    is_replayable: bool = False  # known to do the same under a CUDA graph
    fault_reasons: list[str] = field(default_factory=list)  # beside index_sites, where it is not an index's range
    safe_indices: SafeIndices | None = None  # where that covers all of index_sites
    written_inputs: list[int] = field(default_factory=list)  # their new values are the last outputs
    parameters: list[str] = field(default_factory=list)  # the names of the first arguments
    keyword_only: int = 0  # how many of the last arguments the model would not take by position
    dla_core: int = 0
    precision: str | None = None  # the least that it computes in, such as "half" or "int8". None where not recorded
    output_shapes: list[list[int | str]] = field(default_factory=list)  # to be shown. Empty where not recorded
    empty_calls: EmptyCalls | None = None  # where min_shapes had a 0
    needs_dense: str = ""  # why the model gives other results for inputs with other strides
    needs_distinct: str = ""  # likewise, if one tensor is given twice
    needs_detached: str = ""  # likewise, for an input that requires a gradient
    limits: dict[str, Limit] = field(default_factory=dict)  # by name, of the inputs that can make the engine go wrong
    from_plugins: list[str] = field(default_factory=list)  # the outputs that a plugin writes and no layer reads
    state: list[str] = field(default_factory=list)  # the names of the last inputs, which the module supplies and keeps
    # By name, the state that shares memory in eager: "with" which given inputs and results, counted together; whether
    # it "is_whole" and always the first of those; "from" which state it may be handed on; and "where" it is kept.
    aliases: dict[str, dict[str, Any]] = field(default_factory=dict)
    mixes_rows: str | None = None  # why unrelated calls cannot share a batch. Empty if they can, None if not recorded

    @property
    def given_inputs(self) -> list[Input]:
        """Those that the caller passes."""
        return self.inputs[: len(self.inputs) - len(self.state)]

    @property
    def state_inputs(self) -> dict[str, Input]:
        """Each is an argument of its own, after the caller's, and is written."""
        return dict(zip(self.state, self.inputs[len(self.given_inputs) :]))

    def without_state(self) -> Signature:
        """As the module's caller sees it."""
        if not self.state:
            return self
        end = -len(self.state)
        return replace(
            self,
            inputs=self.inputs[:end],
            outputs=self.outputs[:end],
            input_structure=Structure(["list", self.input_structure.tree[1][:end]]),
            written_inputs=self.written_inputs[:end],
            output_shapes=self.output_shapes[:end],
            state=[],
            aliases={},
        )

    @property
    def keywords(self) -> list[str]:
        """The names of the last arguments, which are not taken by position."""
        return self.parameters[len(self.parameters) - self.keyword_only :]

    @property
    def returned(self) -> list[Output]:
        """The outputs that are in the model's result, without the new values of its inputs."""
        return self.outputs[: len(self.outputs) - len(self.written_inputs)]

    @property
    def may_be_zero(self) -> frozenset[str]:
        """The dynamic axes that a call may leave empty."""
        return self.empty_calls.axes if self.empty_calls else frozenset()

    @property
    def profile_count(self) -> int:
        return profile_count(self.inputs)

    def profile_for(self, shapes: Sequence[Sequence[int]]) -> int | None:
        """The first shape profile that takes them."""
        for number in range(self.profile_count):
            if all(port.in_profile(number).accepts(shape) for port, shape in zip(self.inputs, shapes)):
                return number
        return None

    def tensors_of(self, inputs: Any) -> list[torch.Tensor]:
        """`inputs` is a list of arguments, or a dict of them by name."""
        return self.flatten(self.bind((), inputs) if isinstance(inputs, dict) else self.bind(inputs, {}))

    def outputs_of(self, result: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A call's tensors in the order of `outputs`: its result's, and then those of `inputs` that it wrote to."""
        results = self.output_structure.flatten(result, "result", check_constants=False)
        return [*results, *(inputs[number] for number in self.written_inputs)]

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """A call's arguments, in order."""
        if not named and not self.keyword_only:
            return positional
        count, rest = len(self.input_structure.tree[1]) - len(self.state), self.parameters[len(positional) :]
        by_position = count - self.keyword_only
        if len(positional) > by_position or len(positional) + len(rest) != count or named.keys() != set(rest):
            names = [*self.parameters, *["_"] * (count - len(self.parameters))]
            names[by_position:by_position] = ["*"] * bool(self.keyword_only)
            raise TypeError(
                f"This module was converted with the arguments ({', '.join(names)}), "
                f"but was given {len(positional)} by position and {list(named)} by name."
            )
        return [*positional, *(named[name] for name in rest)]

    def flatten(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """The tensors of one call, once its nesting and dtypes have been checked."""
        expected, given = (len(side) - len(self.state) for side in (self.input_structure.tree[1], arguments))
        if given != expected:
            raise TypeError(
                f"This module takes {expected} positional argument(s), but was given {given}. {self._takes()}"
            )
        try:
            tensors = self.input_structure.flatten(arguments, "inputs")
        except ValueError as error:
            raise ValueError(f"{error} {self._takes()}") from None
        for port, tensor in zip(self.inputs, tensors):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{port.name} must be a tensor, {port}, not a {type(tensor).__name__}.")
            if tensor.dtype != port.dtype:
                raise TypeError(f"{port.name} is {dtype_name(tensor.dtype)}, but the engine takes {port}.")
        return tensors

    def _takes(self) -> str:
        return f"The engine takes {', '.join(f'{port.name}: {port}' for port in self.given_inputs)}."

    def check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        may_be_zero = self.may_be_zero
        for port, shape in zip(self.inputs, shapes):
            if not port.accepts([n or int(axis_name(port.name, axis) in may_be_zero) for axis, n in enumerate(shape)]):
                raise ValueError(
                    f"{port.name} has the shape {tuple(shape)}, but the engine takes {port}. "
                    "To accept other shapes, convert with min_shapes and max_shapes, or max_batch_size."
                )
        lengths = axis_lengths(self.inputs, shapes)
        if self.profile_count > 1 and all(lengths.values()) and self.profile_for(shapes) is None:
            given = ", ".join(str(tuple(shape)) for shape in shapes[: len(self.given_inputs)])
            raise ValueError(f"No one shape profile takes {given}. {self._takes()} Add one to shape_profiles.")
        for condition in self.conditions:
            if not evaluate(condition.test, lengths):
                given = ", ".join(f"{name} is {lengths[name]}" for name in sorted(condition.test.axes))
                raise ValueError(
                    f"The engine is valid only where {condition.test}, but {given}.\n"
                    f"The model relies on that {condition.where}"
                )
        if self.empty_calls and not all(lengths.values()):
            self.empty_calls.check(lengths)

    def check_objects(self, tensors: Sequence[torch.Tensor]) -> None:
        """For what the model asks of its inputs, beside their shapes and values."""
        if not (self.needs_dense or self.needs_distinct or self.needs_detached):
            return
        firsts: dict[int, str] = {}
        for port, tensor in zip(self.inputs, tensors):
            if self.needs_dense and not is_dense(tensor):
                raise ValueError(f"{port.name} is not dense. Pass x.contiguous().clone().\n{self.needs_dense}")
            if self.needs_distinct and (first := firsts.setdefault(id(tensor), port.name)) != port.name:
                raise ValueError(
                    f"{port.name} is the same tensor as {first}. Pass a clone, or for the other result convert a "
                    f"function that takes it once.\n{self.needs_distinct}"
                )
            if self.needs_detached and tensor.requires_grad:
                raise ValueError(f"{port.name} requires a gradient. Pass x.detach().\n{self.needs_detached}")

    def check_values(self, tensors: Sequence[torch.Tensor]) -> None:
        """Waits for the GPU."""
        for number, (port, tensor) in enumerate(zip(self.inputs, tensors)):
            if port.name in self.limits:
                advice = "" if number < len(self.given_inputs) else _STATE_ADVICE
                self.limits[port.name].check(port.name, tensor, advice)

    def needs_engine(self, shapes: Sequence[Sequence[int]]) -> bool:
        """For shapes that have been checked."""
        return not self.empty_calls or all(axis_lengths(self.inputs, shapes).values())

    def empty_result(self, inputs: Sequence[torch.Tensor]) -> Any:
        """What the model returns from a call that does not need the engine."""
        assert self.empty_calls
        shapes = shapes_at(self.empty_calls.shapes, axis_lengths(self.inputs, [x.shape for x in inputs]))
        tensors = [
            torch.empty(shape, dtype=port.dtype, device="cpu" if port.on_host else inputs[0].device)
            for port, shape in zip(self.outputs, shapes)
        ]
        return self.output_structure.unflatten(tensors)

    def narrow(
        self, tensors: Sequence[torch.Tensor], dtypes: Mapping[str, torch.dtype], check_int64: bool = True
    ) -> dict[str, torch.Tensor]:
        """The inputs that the engine has, by name and in the engine's own dtypes."""
        named = {port.name: as_real(tensor) for port, tensor in zip(self.inputs, tensors) if port.name in dtypes}
        for name, tensor in named.items():
            if tensor.dtype != dtypes[name]:
                if tensor.dtype == torch.float64 and name in self.limits and self.limits[name].is_for_float64:
                    self.limits[name].check(name, tensor)  # after the cast, the screen could not tell
                if check_int64 and tensor.dtype == torch.int64 and (value := beyond_int32(tensor)) is not None:
                    raise OverflowError(
                        f"{name} holds {value}, and this TensorRT has only 32-bit integers. "
                        "Keep the values within int32, or use TensorRT 10."
                    )
                named[name] = tensor.to(dtypes[name])
        return named

    def reports(self, check_int64: bool, check_indices: bool = True) -> list[str]:
        """The outputs whose values `assemble` reads."""
        is_padded = any(port.trims for port in self.outputs)
        are_read = self.overflow_sites and check_int64, self.index_sites and check_indices, is_padded
        return [name for name, is_read in zip((OVERFLOW_OUTPUT, INDEX_OUTPUT, LENGTHS_OUTPUT), are_read) if is_read]

    def assemble(
        self,
        results: Mapping[str, torch.Tensor],
        inputs: Sequence[torch.Tensor],
        check_int64: bool = True,
        check_indices: bool = True,
    ) -> Any:
        """The engine's outputs as the model returns them. Inputs that the model writes to get their new values."""
        if self.overflow_sites and check_int64:
            for site, magnitude in zip(self.overflow_sites, results[OVERFLOW_OUTPUT].tolist()):
                if not magnitude < OVERFLOW_THRESHOLD:
                    raise OverflowError(
                        f"An int64 value reached {magnitude:.4g} {site}\n"
                        "This TensorRT computes integers in 32 bits. Keep the values smaller, or use TensorRT 10."
                    )
        if self.index_sites and check_indices:
            faults = results[INDEX_OUTPUT].tolist()
            for site, is_faulty, reason in zip_longest(self.index_sites, faults, self.fault_reasons):
                if is_faulty:
                    error = ValueError(f"{reason} {site}") if reason else IndexError(f"An index is out of range {site}")
                    vars(error)["site"] = site  # for diagnose
                    raise error
        tensors, lengths = [], None
        for port in self.outputs:
            tensor = results[port.name]
            for axis, place in port.trims:
                lengths = lengths or results[LENGTHS_OUTPUT].tolist()
                tensor = tensor.narrow(axis, 0, lengths[place]).contiguous()
            tensor = tensor if tensor.dtype == port.dtype else from_real(tensor, port.dtype)
            tensors.append(tensor.cpu() if port.on_host else tensor)
        if self.written_inputs:
            self._write_back(inputs, tensors[-len(self.written_inputs) :])
        return self.output_structure.unflatten(tensors)

    def _write_back(self, inputs: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
        storages = [x.untyped_storage().data_ptr() for x in inputs]
        for number in self.written_inputs:
            if storages[number] and storages.count(storages[number]) > 1:
                name = self.inputs[number].name
                raise ValueError(
                    f"The model writes to {name}, which shares its memory with another input. Pass a clone."
                )
        with torch.no_grad():
            for number, value in zip(self.written_inputs, values):
                inputs[number].copy_(value)

    def to_dict(self) -> dict[str, Any]:
        """Plain containers only, so that `torch.load(weights_only=True)` reads it."""
        return {
            **{name: value for name, value in vars(self).items() if name not in ("state", "aliases") or value},
            "inputs": [port.to_dict() for port in self.inputs],
            "outputs": [{**vars(port), "dtype": dtype_name(port.dtype)} for port in self.outputs],
            "input_structure": self.input_structure.tree,
            "output_structure": self.output_structure.tree,
            "conditions": [[to_lists(condition.test), condition.where] for condition in self.conditions],
            "empty_calls": self.empty_calls and self.empty_calls.to_dict(),
            "safe_indices": self.safe_indices and self.safe_indices.to_dict(),
            "limits": {name: limit.to_list() for name, limit in self.limits.items()},
        }

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> Signature:
        """A field that an earlier format lacks has its default."""
        return replace(
            Signature(**{each.name: copy.copy(saved[each.name]) for each in fields(Signature) if each.name in saved}),
            inputs=[Input(**{**port, "dtype": getattr(torch, port["dtype"])}) for port in saved["inputs"]],
            outputs=[Output(**{**port, "dtype": getattr(torch, port["dtype"])}) for port in saved["outputs"]],
            input_structure=Structure(saved["input_structure"]),
            output_structure=Structure(saved["output_structure"]),
            conditions=[Condition(from_lists(test), where) for test, where in saved["conditions"]],
            empty_calls=EmptyCalls.from_dict(saved["empty_calls"]) if saved.get("empty_calls") else None,
            safe_indices=SafeIndices.from_dict(saved["safe_indices"]) if saved.get("safe_indices") else None,
            limits={name: Limit.from_list(limit) for name, limit in saved.get("limits", {}).items()},
        )


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.storage_offset()
