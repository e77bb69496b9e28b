"""The speed that each main kernel could reach on an H100, from the instructions in its inner loop. It needs no GPU."""
