"""INT8: by TensorRT's calibrator where it has one, and otherwise by Q/DQ layers whose ranges are measured here."""
