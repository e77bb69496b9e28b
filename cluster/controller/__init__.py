"""The controller, which starts, watches, replaces and resizes a cluster's processes."""
