"""Small operations on each token alone, which only some families need. `reference` defines them."""
