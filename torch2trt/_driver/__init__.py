"""Runs the stages in order, and goes back where one of them fails."""
