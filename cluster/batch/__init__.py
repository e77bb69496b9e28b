"""`moesaic batch`: sending a file of requests to a cluster."""
