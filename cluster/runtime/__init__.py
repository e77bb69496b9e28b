"""Running a cluster's processes on Ray."""
