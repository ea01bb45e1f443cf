from ..products import is_product as is_product
