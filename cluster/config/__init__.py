"""The schemas of the config file and the keys file, and the code that loads them."""
