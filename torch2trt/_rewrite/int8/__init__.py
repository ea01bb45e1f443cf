"""Says in the graph what is INT8: marks on activations, and steps for each product's weights."""
