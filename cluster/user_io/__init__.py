"""Text, paths and sizes as people write them, and messages at the terminal."""
