"""Split prefill and decode: one decoder has a peer compute a long prompt, and takes its KV.

    decode side (`transfers`)                          prefill side (`leases`)
    ALLOCATE  takes blocks, and pauses    Prefill ->   computes the prompt under a lease
    LOAD      fills those it lacks        Load    ->   answers as each piece is computed
    GENERATE  resumes the sequence        Finish  ->   lets go, or else does at its time-out

Whatever goes wrong, the sequence resumes with the blocks that it has, and computes the rest.
"""
