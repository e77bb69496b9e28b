"""Requests and replies as protobuf messages: building, checking and joining them."""
