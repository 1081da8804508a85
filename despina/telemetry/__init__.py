"""One record for each request, and the log line, the metrics and the span that are made from it."""
