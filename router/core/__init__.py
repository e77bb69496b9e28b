"""A request's path through the router, whichever API it came from."""
