"""Adding, replacing and removing deployments while the cluster serves."""
