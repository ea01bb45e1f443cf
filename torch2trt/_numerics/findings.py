from .comparer import compare_with_graph

compare = compare_with_graph
