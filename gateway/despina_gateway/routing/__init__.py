"""From a model to one of its decoders: a lone one, a rank in one Triton, or a replica.

`affinity` names a conversation, `router` finds its decoder, `failover` follows a generation and
moves it if that decoder dies, and `replay` makes sure that the client cannot tell.
"""
