"""The kinds of mixer: the part of a layer that passes information between tokens."""
