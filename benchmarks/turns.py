"""Lets processes share a GPU while they build. They take turns to time kernels, and compile side by side.

Timed at once, each kernel waits for the others' time slices, and a build takes many times as long.
"""

import contextlib
import fcntl
import time

STARTS, ENDS = "--------------- Timing Runner", ("Fastest Tactic", ">>>>>>", "*******", "=======")
MOSTLY_COMPILING = "(Myelin", "(PointWise"


class Turns(contextlib.AbstractContextManager):
    """All that have the same file take turns. As a context, it gives up any turn at the end."""

    def __init__(self, path):
        self._lock, self.seconds_waited = open(path, "w"), 0.0  # noqa: SIM115

    def take(self):
        start = time.perf_counter()
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.seconds_waited += time.perf_counter() - start
        return self

    def __exit__(self, *error):
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def follow(self, message):
        """TensorRT 8's verbose log."""
        if message.startswith(STARTS) and not message[message.rfind("(") :].startswith(MOSTLY_COMPILING):
            self.take()
        elif message.startswith((STARTS, *ENDS)):
            self.__exit__()
