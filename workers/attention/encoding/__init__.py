"""An attention worker's side of the encoder pool: getting the rows of a sequence's images before it runs."""
