"""What every kind of link shares: its socket, its terms, and the layout of its requests and replies."""
