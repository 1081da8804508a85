"""The step loop. It deals in token ids, and knows nothing of text, Triton or HTTP."""
