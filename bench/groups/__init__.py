"""Groups of the two pools: real ones with paced workers, and a simulated thousand GPUs."""
