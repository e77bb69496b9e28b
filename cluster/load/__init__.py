"""`moesaic bench`: sending load to an OpenAI-compatible server, and measuring its answers."""
