"""The plain types that the controller, routers and workers must agree on."""
