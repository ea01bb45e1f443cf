from .._ir.ops import *  # noqa: F403
