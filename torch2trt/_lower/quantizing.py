"""The former place of a constant."""

from .operators import LARGEST_STEP as LARGEST_STEP
