"""The router's pure policies for ordering, placing and splitting requests."""
