"""Texts in, one vector each out: an embedding, or a reranker's or classifier's logits.

inputs    a text, a pair or a list of ids becomes tokens
runner    tokens go through the graph
pooling   a vector for each token becomes one for the text
encoder   those three, for one stored model
batcher   the one queue, in which the inputs of all requests share runs
embedder  serves the gateway and `LLM`
host      serves the callers of `<name>_encoder`
"""
