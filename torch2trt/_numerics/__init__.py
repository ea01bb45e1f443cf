"""How far a right result may differ from eager's.

`rounding` has the sizes of an engine's errors. `noise` applies them to an eager run, from which an `Oracle` learns the
tolerances that the `comparer` holds results to. `simulation` applies one kind at a time, to choose precisions.
"""

from .comparer import compare as compare
from .comparer import compare_with_graph as compare_with_graph
from .comparer import differs as differs
from .comparer.findings import Figures as Figures
from .comparer.findings import Finding as Finding
from .products import is_product as is_product
from .rounding import Rounding as Rounding
from .rounding import has_tf32 as has_tf32
from .widening import products_to_widen as products_to_widen

REFUSALS = (OverflowError, ValueError, IndexError)  # what a call raises for values that its engine cannot take
