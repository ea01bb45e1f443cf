"""Has the builders of pytest's workers take turns at the GPU."""

import contextlib
from unittest import mock

from torch2trt import _trt
from turns import Turns


@contextlib.contextmanager
def taking_turns(path):
    logger = type(_trt.logger())
    true_log = logger.log

    def log(self, severity, message):
        turns.follow(message)
        true_log(self, severity, message)

    with Turns(path) as turns, mock.patch.object(logger, "log", log):
        yield
