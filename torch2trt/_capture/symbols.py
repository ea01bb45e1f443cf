from .tracing import *  # noqa: F403
