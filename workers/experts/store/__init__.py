"""Keeping a worker's experts in HBM, in DRAM or on SSD."""
