from ..widening import products_to_widen as products_to_widen
