"""The router, which stands between clients and attention workers, and the Python client."""
