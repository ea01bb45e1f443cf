"""The former spelling of `Environment`, until `_build` has switched."""

from typing import Any

from .._ir.environment import Environment
from .._ir.safeguards import Safeguards


class Conversion(Environment):
    def __init__(self, calls: Any, options: Any, config: Any, is_for_this_gpu: bool, safeguards: Any = None) -> None:
        super().__init__(options, is_for_this_gpu, safeguards or Safeguards(), calls, config)
        vars(self).update(calls=calls, trusting=self.assumed_finite, routes=[])
