"""Feeds a dataset to TensorRT's INT8 calibration. Importing this imports TensorRT."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Sequence

import torch

from ... import _trt
from ..._base import files
from ..._ir.dtypes import as_real, beyond_int32, carrier
from ..._ir.structure import Structure

trt = _trt.library()
# TensorRT 11 and TensorRT-RTX have neither.
DEFAULT_CALIBRATION_ALGORITHM = getattr(getattr(trt, "CalibrationAlgoType", None), "ENTROPY_CALIBRATION_2", None)
_Calibrator: Any = getattr(trt, "IInt8Calibrator", object)


class DatasetCalibrator(_Calibrator):  # type: ignore[misc]
    """Each item of `dataset` is one call's arguments, in the shapes of the calibration profile."""

    def __init__(
        self,
        dataset: Any,
        algorithm: Any = DEFAULT_CALIBRATION_ALGORITHM,
        cache_file: str | os.PathLike[str] | None = None,
        flattener: Any = None,
    ) -> None:
        super().__init__()
        self.dataset, self.algorithm, self.cache_file, self.flattener = dataset, algorithm, cache_file, flattener
        self.count = 0
        self._on_the_gpu: list[torch.Tensor] = []  # TensorRT reads them after get_batch returns

    def get_batch(self, names: Sequence[str] = (), *_: Any) -> list[int]:
        if self.count >= len(self.dataset):
            return []
        item = self.dataset[self.count]
        self.count += 1
        return self._addresses_of(self.flattener.flatten(item) if self.flattener else Structure.of(item, "item")[1])

    def get_algorithm(self) -> Any:
        return self.algorithm

    def get_batch_size(self) -> int:
        return 1

    def read_calibration_cache(self, *_: Any) -> bytes | None:
        is_saved = self.cache_file is not None and os.path.exists(self.cache_file)
        return Path(self.cache_file or "").read_bytes() if is_saved else None

    def write_calibration_cache(self, cache: Any, *_: Any) -> None:
        if self.cache_file is not None:
            files.write(Path(self.cache_file), bytes(cache))

    def _addresses_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        self._on_the_gpu = [_as_bound(x) for x in tensors]
        torch.cuda.synchronize()  # calibration runs on a stream of its own
        return [x.data_ptr() for x in self._on_the_gpu]


def _as_bound(x: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.int64 and not _trt.has_int64():
        if (value := beyond_int32(x)) is not None:
            raise OverflowError(f"The calibration data holds {value}, and this TensorRT has only 32-bit integers.")
        x = x.int()
    x = as_real(x.detach())
    return x.to("cuda", carrier(x.dtype)).contiguous()
