"""What the benchmarks and the tests share: loads, test hosts and random weights."""
