"""`F.interpolate` and its relatives, with eager's coordinates."""
