"""Finding, checking and reading the tensors in a checkpoint's files."""
