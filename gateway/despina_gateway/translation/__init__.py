"""What the APIs that generate have in common.

Each is a translation in (a `GenerationBody`, to the one request type) and a translation out (a
`Translation`, from the one event stream). `relay` runs the two together.
"""
