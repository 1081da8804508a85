"""Split prefill and decode: one decoder has a peer compute a long prompt, and takes its KV.

decode side (`connector`)                     prefill side (`leases`)
a load starts            Prefill ->   computes the prompt under a lease
blocks are delivered     ReadBlocks    ->   answers as each piece is computed
the load is closed       Finish  ->   lets go, or else does at its time-out
"""
