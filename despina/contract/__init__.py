"""The types that the other packages exchange. This package imports none of them."""
