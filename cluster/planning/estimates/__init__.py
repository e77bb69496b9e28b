"""One way to serve a workload, and the estimates of its memory, speed and waiting times."""
