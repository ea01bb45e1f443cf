"""How far a right result may differ from eager's.

`rounding` has the sizes of an engine's errors. `noise` applies them to an eager run, from which an `Oracle` learns the
tolerances that the `comparer` holds results to. `simulation` applies one kind at a time, to choose precisions.
"""

from .comparer import compare, compare_with_graph, differs
from .comparer.findings import Figures, Finding
from .products import is_product
from .rounding import Rounding, has_tf32
from .widening import products_to_widen

REFUSALS = (OverflowError, ValueError, IndexError)  # what a call raises for values that its engine cannot take

__all__ = [
    "REFUSALS",
    "Figures",
    "Finding",
    "Rounding",
    "compare",
    "compare_with_graph",
    "differs",
    "has_tf32",
    "is_product",
    "products_to_widen",
]
