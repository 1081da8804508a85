"""The parts that families are made of. Each emits its own nodes, and reads its own weights."""
