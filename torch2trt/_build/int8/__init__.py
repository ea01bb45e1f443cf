"""Calibration for INT8: of the ranges for Q/DQ layers, or by TensorRT's calibrator where only that serves."""
