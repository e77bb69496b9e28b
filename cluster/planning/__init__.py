"""`moesaic plan`: estimates from a config.json, the hardware and a workload."""
