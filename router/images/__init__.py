"""A request's images: checking them, showing them to the chat template, and giving each its tokens."""
