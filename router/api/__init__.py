"""The router's two ports, gRPC and HTTP. Both translate calls for the same core."""
