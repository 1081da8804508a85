"""Several decoders of one model: ranks in one Triton, replicas behind a proxy, or both.

`affinity` names a conversation, `router` finds its decoder, `failover` moves a generation whose
decoder has died, and `replay` makes sure that the client cannot tell. A lone decoder needs none.
"""
