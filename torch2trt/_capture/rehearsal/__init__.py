"""Runs the model in eager before it is traced. These runs are what the graph must later reproduce."""

from ..inputs import fresh_values, is_varied
from .runs import Run

__all__ = ["Run", "fresh_values", "is_varied"]
