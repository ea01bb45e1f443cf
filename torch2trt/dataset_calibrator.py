"""Feeds a dataset to TensorRT's INT8 calibration. Importing this imports TensorRT."""

from ._build.int8.calibrator import DEFAULT_CALIBRATION_ALGORITHM, DatasetCalibrator

__all__ = ["DEFAULT_CALIBRATION_ALGORITHM", "DatasetCalibrator"]
