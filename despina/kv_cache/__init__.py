"""Which blocks hold whose state. It deals in integers; runners own the tensors."""
