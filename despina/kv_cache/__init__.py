"""Which blocks hold whose KV and state. It deals in integers; runners own the tensors.

spec          what each group of layers must keep, and the one budget that they share
sequence      a sequence as the cache sees it, and the hashes that name its prefixes
prefix_index  which block is cached under which hash, and which gives way next
pool          who holds each block
tables        one sequence's blocks in one group
retention     sessions and pins, which keep blocks cached for longer
manager       all that the scheduler calls
connector     places outside the pool that take or supply blocks, and their loads
"""
