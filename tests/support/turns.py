"""Lets builders in several processes share a GPU. They take turns to time kernels, and compile side by side.

Timed at once, each kernel waits for the others' time slices, and a build takes many times as long.
"""

import contextlib
import fcntl
from unittest import mock

from torch2trt import _trt

STARTS, ENDS = "--------------- Timing Runner", ("Fastest Tactic", ">>>>>>", "*******", "=======")
MOSTLY_COMPILING = "(Myelin", "(PointWise"


@contextlib.contextmanager
def taking_turns(path):
    """It follows TensorRT 8's verbose log."""
    logger = type(_trt.logger())
    true_log = logger.log

    def log(self, severity, message):
        if message.startswith((STARTS, *ENDS)):
            is_timing = message.startswith(STARTS) and not message[message.rfind("(") :].startswith(MOSTLY_COMPILING)
            fcntl.flock(lock, fcntl.LOCK_EX if is_timing else fcntl.LOCK_UN)
        true_log(self, severity, message)

    with open(path, "w") as lock, mock.patch.object(logger, "log", log):
        yield
