"""The requests, events and step plans that the other packages exchange."""
