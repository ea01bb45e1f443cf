"""Runs ops on fake tensors, and records them as a graph. Rewrites trace with the names given here."""

from .guards import counterexamples
from .recorder import CaptureStopped, Recorder
from .symbols import Guard, Symbols

__all__ = ["CaptureStopped", "Guard", "Recorder", "Symbols", "counterexamples"]
