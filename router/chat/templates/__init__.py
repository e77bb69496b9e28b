"""Finding out what a chat template can do, and fitting instructions and the effort of reasoning to it."""
