"""One client against the rest: each limit at, just past and at ten times its value."""
