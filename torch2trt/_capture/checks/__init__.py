"""Asks eager what a trace cannot see."""
