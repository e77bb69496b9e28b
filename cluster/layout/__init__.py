"""How many workers a cluster has, and the node and memory budgets of each."""
