"""`despina run-batch`: a file of requests in, a file of their answers out, in the same order."""
