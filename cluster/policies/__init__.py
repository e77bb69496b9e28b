"""The controller's decisions, as pure functions of measurements and the time."""
