"""Tool calls whose syntax is described as data, and the grammar and the parser that follow from a description."""
