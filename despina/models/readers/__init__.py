"""Each reader gives one kind of file's tensors, by name."""
