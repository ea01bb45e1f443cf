"""The file that `int8_calib_cache` names. Ranges from another model would be silently wrong, so it says whose it is."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from ..._base import files

_FORMAT_VERSION = 2  # only of ranges. A table is still in version 1
_KEYS = {"format_version", "owner", "calibration"}


def holds_a_table(path: str | os.PathLike[str] | None) -> bool:
    """Whether the file is a calibrator's, whose table is text."""
    return isinstance(_entries(path).get("calibration"), str)


def predates_following(path: str | os.PathLike[str] | None) -> bool:
    """Whether the file is from a version that took `min`, or a slice that clamps, for a branch on sizes."""
    saved = _entries(path)
    return bool(saved) and not saved.get("follows_python")


def saved_peaks(path: str | os.PathLike[str] | None) -> list[float]:
    """Of the inputs in the calibration data. Version 1.0.0 saved none."""
    return list(_entries(path).get("input_peaks", []))


def _entries(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Empty if there is no file, or it is not one of ours."""
    try:
        saved = json.loads(Path(path).read_bytes()) if path and os.path.exists(path) else {}
        return {**saved, "format_version": int(saved["format_version"])} if set(saved) >= _KEYS else {}
    except (ValueError, TypeError):
        return {}


@dataclass(frozen=True)
class CalibrationCache:
    path: str | os.PathLike[str] | None
    owner: str  # a digest of all that the calibration holds for
    adapted: Callable[[Any], Any] = lambda calibration: calibration

    def read(self) -> Any:
        """None if there is no file yet."""
        if self.path is None or not os.path.exists(self.path):
            return None
        if not (saved := _entries(self.path)):
            raise ValueError(f"{self.path} is not a calibration cache of torch2trt's. Name another file.")
        if (version := saved["format_version"]) > _FORMAT_VERSION:
            raise ValueError(f"{self.path} has format version {version}. Upgrade torch2trt, or name another file.")
        if saved["owner"] != self.owner:
            raise ValueError(
                f"{self.path} was calibrated for another model, weights, shapes or TensorRT. "
                "Delete it to calibrate again, or name another file."
            )
        return self.adapted(saved["calibration"])

    def is_anothers(self) -> bool:
        """Whether `read` would refuse the file."""
        try:
            self.read()
        except ValueError:
            return True
        return False

    def write(self, calibration: Any, peaks: list[float]) -> None:
        if self.path is not None:
            version = 1 if isinstance(calibration, str) else _FORMAT_VERSION
            saved = {"format_version": version, "owner": self.owner, "calibration": calibration, "input_peaks": peaks}
            saved["follows_python"] = not predates_following(self.path)
            files.write(Path(self.path), json.dumps(saved).encode())
