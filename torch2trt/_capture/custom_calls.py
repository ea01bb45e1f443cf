from .._ir.custom_calls import *  # noqa: F403
