"""Carrying out the orders that operators give through `Admin`."""
