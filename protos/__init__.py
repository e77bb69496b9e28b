"""What the parts of Moesaic share: the gRPC schemas, their generated code and a few plain types."""
