"""Lets the model run, and leaves it, the process and what is outside as they were."""
