"""The HTTP skin: the OpenAI routes, health and metrics."""
