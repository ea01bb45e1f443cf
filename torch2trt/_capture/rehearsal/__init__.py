"""Runs the model in eager before it is traced. These runs are what the graph must later reproduce."""
