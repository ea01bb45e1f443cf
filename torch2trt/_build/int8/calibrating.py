"""Runs TensorRT's calibrator during a build."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

from ... import _trt
from ..._base import interrupts
from ..._base.errors import ConversionError, warn_caller
from ..._ir.dtypes import engine_shape
from .batches import Batches
from .cache import CalibrationCache


@contextlib.contextmanager
def calibrating(builder: Any, config: Any, batches: Batches, algorithm: Any, cache: CalibrationCache) -> Iterator[None]:
    """Goes around the build. TensorRT swallows what a calibrator raises, so that is raised afterwards."""
    from .calibrator import DEFAULT_CALIBRATION_ALGORITHM, DatasetCalibrator  # it imports TensorRT

    names, saved = [port.name for port in batches.ports], cache.read()
    shapes = [port.opt_shape for port in batches.ports] if saved else [tuple(x.shape) for x in batches[0]]
    errors: list[Exception] = []
    skipped: list[int] = []
    tables: list[str] = []
    remaining = enumerate(batches)  # each is read once, since a dataset may give another shape the next time

    class Calibrator(DatasetCalibrator):
        def get_batch(self, wanted: Sequence[str] = (), *_: Any) -> list[int]:
            return interrupts.in_the_callers_thread(lambda: self._next_batch(wanted), [])

        def _next_batch(self, wanted: Sequence[str]) -> list[int]:
            try:
                for number, batch in remaining:
                    if [tuple(x.shape) for x in batch] == shapes:
                        return self._addresses_of([batch[names.index(name)] for name in wanted])
                    skipped.append(number)
            except Exception as error:
                errors.append(error)
            return []

        def read_calibration_cache(self, *_: Any) -> bytes | None:
            return saved.encode("latin-1") if saved else None

        def write_calibration_cache(self, table: Any, *_: Any) -> None:
            tables.append(bytes(table).decode("latin-1"))

    calibrator = Calibrator(batches, DEFAULT_CALIBRATION_ALGORITHM if algorithm is None else algorithm)
    config.set_flag(_trt.library().BuilderFlag.INT8)
    config.set_flag(_trt.library().BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    config.int8_calibrator = calibrator
    if any(port.dynamic_axes for port in batches.ports):
        profile = builder.create_optimization_profile()
        for port, shape in zip(batches.ports, shapes):
            if port.dynamic_axes:
                profile.set_shape(port.name, *[engine_shape(shape, port.dtype)] * 3)
        config.set_calibration_profile(profile)
    try:
        yield
    except ConversionError:
        if not errors:
            raise
    if errors:
        raise errors[0]
    if skipped:
        warn_caller(
            f"TensorRT calibrates at one shape, so {len(skipped)} of {len(batches)} batches were left out, "
            f"as they differ from the first, {shapes}."
        )
    if tables and not saved:
        cache.write(tables[-1], batches.peaks)
