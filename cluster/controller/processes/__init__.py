"""How the controller starts, calls and watches the processes of routers and workers."""
