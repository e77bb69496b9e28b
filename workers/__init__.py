"""The processes that hold the model: attention workers, expert workers and what they are made of."""
