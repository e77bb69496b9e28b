"""What this machine offers: cores, memory and temporary space."""
