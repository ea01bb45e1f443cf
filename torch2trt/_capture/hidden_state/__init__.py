"""Finds out whether a result depends on anything but the inputs: earlier calls, chance, the time."""
