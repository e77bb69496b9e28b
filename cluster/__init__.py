"""The command line, the config, and the controller that runs routers and workers on Ray."""
