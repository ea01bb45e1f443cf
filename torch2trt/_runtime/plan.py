from .engine import Engine as Plan

__all__ = ["Plan"]
