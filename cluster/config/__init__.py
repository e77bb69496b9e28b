"""The config file and the keys file: their keys, and reading them."""
