"""Runs any decoder graph as it is: in this process (stock), or as another Triton model (BLS)."""

from despina.runners.stock.opening import open_bls, open_stock
from despina.runners.stock.signature import RunnableGraph

__all__ = ["RunnableGraph", "open_bls", "open_stock"]
