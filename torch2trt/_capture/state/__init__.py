"""The tensors that a model keeps from call to call. They become inputs that it writes to, after its own."""
