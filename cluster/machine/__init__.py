"""What this machine offers: cores, memory, NUMA nodes and temporary space."""
