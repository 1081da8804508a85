"""From a model's config and weights to the packed graph.

A family reads a config, and describes the model as layers. Each layer emits its part of the graph,
from the tensors of any reader, which the graph stores at any quantisation.
"""
