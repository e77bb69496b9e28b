"""The parts of supervising routers: their keys and settings, their ports, and their replacement one at a time."""
