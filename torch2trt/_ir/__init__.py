"""The records that pass between stages: options, the graph, its sizes and its signature, and the registries."""
