"""Five models after public reports of wrong or refused conversions. The package holds them, for `torch2trt doctor`."""

from torch2trt._cli.doctor.five_failures import AsppMask, FusedResolutions, NearestChannelsLast, Resize, five_failures

__all__ = ["AsppMask", "FusedResolutions", "NearestChannelsLast", "Resize", "five_failures"]
