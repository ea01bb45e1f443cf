"""Collections of a model's inputs. Each item is the arguments of one call, batch axis included."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import pickle
from pathlib import Path
from typing import IO, Any, Callable, Iterable, Iterator

import torch

from ._base import files
from ._base.capacity import is_out_of_memory
from ._base.errors import tensor_text, warn_caller
from ._base.trees import map_leaves
from ._ir.structure import NotRepresentable, Structure
from .flattener import Flattener

__all__ = ["Dataset", "DatasetRecorder", "FolderDataset", "ListDataset", "TensorBatchDataset"]


class Dataset:
    """The base of collections of a model's inputs. An item is one call's arguments, batch axis included.

    A subclass defines `__len__`, `__getitem__` and, to be recorded into, `insert`. Methods with `flat` give one entry
    for each tensor: in a list if it is true, or else nested like an item.
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def insert(self, item: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define insert.")

    def record(self, module: torch.nn.Module) -> DatasetRecorder:
        """Inside `with dataset.record(module):`, each call of the module becomes an item."""
        return DatasetRecorder(self, module)

    @functools.cached_property
    def flattener(self) -> Flattener:
        if not len(self):
            raise ValueError("The dataset is empty. Insert or record at least one call's arguments.")
        return Flattener.from_value(self[0])

    def num_inputs(self) -> int:
        return len(self.flattener)

    def getitem_flat(self, index: int) -> list[torch.Tensor]:
        path = f"dataset[{index}]"
        tensors = Structure.from_schema(self.flattener.schema).flatten(self[index], path)
        for item in tensors:
            if not isinstance(item, torch.Tensor):
                raise TypeError(f"{path} has a {type(item).__name__} where dataset[0] has a tensor.")
        return tensors

    def item_numel(self, index: int) -> int:
        return sum(tensor.numel() for tensor in self.getitem_flat(index))

    def shapes_for_index(self, index: int, flat: bool = False) -> Any:
        return self._arranged((tensor.shape for tensor in self.getitem_flat(index)), flat)

    def shapes(self, flat: bool = False) -> Any:
        """For each tensor, the list of its shapes in all the items."""
        rows = [self.shapes_for_index(index, flat=True) for index in range(len(self))]
        return self._arranged(([row[number] for row in rows] for number in range(self.num_inputs())), flat)

    def min_shapes(self, flat: bool = False) -> Any:
        return self._arranged(map(torch.Size, self._per_axis(min)), flat)

    def max_shapes(self, flat: bool = False) -> Any:
        return self._arranged(map(torch.Size, self._per_axis(max)), flat)

    def median_numel_shapes(self, flat: bool = False) -> Any:
        """The shapes of the item that is in the middle by its number of elements."""
        by_size = sorted(range(len(self)), key=self.item_numel) or [0]
        return self.shapes_for_index(by_size[len(by_size) // 2], flat)

    def infer_dynamic_axes(self, flat: bool = False) -> Any:
        """For each tensor, the list of axes whose length is not the same in all the items."""
        variety = self._per_axis(lambda lengths: len(set(lengths)))
        return self._arranged(([axis for axis, count in enumerate(counts) if count > 1] for counts in variety), flat)

    def _per_axis(self, summary: Callable[[tuple[int, ...]], int]) -> Iterator[list[int]]:
        for number, shapes in enumerate(self.shapes(flat=True)):
            for index, shape in enumerate(shapes):
                if len(shape) != len(shapes[0]):
                    raise ValueError(
                        f"Tensor {number} has the shape {tuple(shape)} in dataset[{index}], and {tuple(shapes[0])} in "
                        "dataset[0]. It must have the same number of axes in every item."
                    )
            yield [summary(lengths) for lengths in zip(*shapes)]

    def _arranged(self, entries: Iterable[Any], flat: bool) -> Any:
        return list(entries) if flat else self.flattener.unflatten(list(entries))


class DatasetRecorder:
    """A context manager that inserts into `dataset` a copy of the positional arguments of each call of `module`."""

    def __init__(self, dataset: Dataset, module: torch.nn.Module) -> None:
        self.dataset, self.module = dataset, module
        self._hook: Any = None

    def __enter__(self) -> DatasetRecorder:
        if self._hook is not None:
            raise RuntimeError("This recorder is already recording.")
        self._hook = self.module.register_forward_pre_hook(self._insert, with_kwargs=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._hook.remove()
        self._hook = None

    def _insert(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if kwargs:
            warn_caller(f"Arguments passed by name are not recorded: {', '.join(kwargs)}.")
        self.dataset.insert(_copied(args))  # the model may write to them, and a camera loop reuses its buffer


class ListDataset(Dataset):
    """A dataset that keeps its items in the list `items`."""

    def __init__(self, items: Iterable[Any] | None = None) -> None:
        self.items = [] if items is None else list(items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.items[index]

    def insert(self, item: Any) -> None:
        self.items.append(item)


class TensorBatchDataset(Dataset):
    """A dataset that joins what is inserted along axis 0, and gives it back in batches of 1."""

    def __init__(self, tensors: Any = None) -> None:
        self.tensors: list[torch.Tensor] = []
        self._structure = Structure(["any"])
        if tensors is not None:
            self.insert(tensors)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_structure": self._structure.tree}  # so that the pickle names no private class

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state["_structure"]
        vars(self).update(state, _structure=saved if isinstance(saved, Structure) else Structure(saved))

    def __len__(self) -> int:
        return len(self.tensors[0]) if self.tensors else 0

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"A dataset of {len(self)} items has no item {index}.")
        return self._structure.unflatten([tensor[index].unsqueeze(0) for tensor in self.tensors])

    def insert(self, item: Any) -> None:
        try:
            structure, tensors = Structure.of(item, "item")
        except NotRepresentable as error:
            raise TypeError(f"{error.path} is a {type(error.value).__name__}, which has no batches.") from error
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"An item needs tensors that are all as long on axis 0, but its shapes are {shapes}.")
        if not self.tensors:
            self._structure, self.tensors = structure, tensors
            return
        new, old = _layout(structure, tensors), _layout(self._structure, self.tensors)
        if new != old:
            raise ValueError(f"This item is {new}, but those before it are {old}. A ListDataset can hold both.")
        self.tensors = [torch.cat(pair) for pair in zip(self.tensors, tensors)]


class FolderDataset(Dataset):
    """A dataset with one item in each `*.pth` file of a folder, in the order of their names as strings. An item may
    hold only tensors, numbers, strings and plain containers.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = folder
        os.makedirs(folder, exist_ok=True)

    def file_paths(self) -> list[str]:
        names = [name for name in os.listdir(self.folder) if name.endswith(".pth") and not name.startswith(".")]
        return [os.path.join(self.folder, name) for name in sorted(names)]

    def __len__(self) -> int:
        return len(self.file_paths())

    def __getitem__(self, index: int) -> Any:
        path = self.file_paths()[index]
        try:
            with open(path, "rb") as file:
                return _load(file, None if torch.cuda.is_available() else "cpu")
        except Exception as error:  # damage shows as any of a dozen types
            if isinstance(error, OSError) or is_out_of_memory(error):
                raise
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and plain containers, which is not safe to load."
            ) from error

    def insert(self, item: Any) -> None:
        """Writes `input_<n>.pth`. A reader sees all of it or nothing, and other writers may share the folder."""
        torch.save(_copied(item), buffer := io.BytesIO())  # of a view, torch would save the whole storage
        try:
            _load(buffer, "cpu")
        except pickle.UnpicklingError as error:
            raise TypeError("An item may hold only tensors, numbers, strings, lists, tuples and dicts.") from error
        taken = set(os.listdir(self.folder))
        for name in itertools.filterfalse(taken.__contains__, map("input_{}.pth".format, itertools.count())):
            claim, path = Path(self.folder, f".{name}.writing"), Path(self.folder, name)
            try:
                claim.mkdir()  # it is atomic, also on a memory card that has no hard links
            except FileExistsError:
                continue
            try:
                if not os.path.lexists(path):  # another writer may have finished since the listing
                    return files.write(path, buffer.getbuffer())
            finally:
                claim.rmdir()


def _load(file: IO[bytes], device: str | None) -> Any:
    files.check_archive(file)
    return torch.load(file, map_location=device, weights_only=True)


def _copied(item: Any) -> Any:
    with contextlib.suppress(NotRepresentable):
        Structure.of(item, "the item")  # refuses what is nested without end
    return map_leaves(torch.Tensor, lambda tensor: tensor.detach().clone(), item)


def _layout(structure: Structure, tensors: list[torch.Tensor]) -> Any:
    """All that batches must have in common to be joined."""
    described = structure.unflatten([f"{tensor_text(x.dtype, ['n', *x.shape[1:]])} on {x.device}" for x in tensors])
    return list(described) if isinstance(described, tuple) else described  # a recorder gives tuples
