"""Run: loads an engine, binds tensors and enqueues. It needs none of the stages that convert."""
