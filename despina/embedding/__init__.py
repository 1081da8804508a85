"""Texts in, one vector each out: an embedding, or a reranker's or classifier's logits.

Such a model is two Triton models. The `TextEncoder` holds the graph behind Triton's batcher.
The `Embedder` takes the gateway's calls and feeds it, and so can still say how it is while a long
batch runs. Nothing here knows that it runs inside Triton.
"""
