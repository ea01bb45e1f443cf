"""The Python side of our own TensorRT plugins. Their sources, and the command that builds them, are in plugins/."""
