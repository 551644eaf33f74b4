"""The gRPC layer: it turns messages into calls on the daemon's parts, and results and errors back into messages."""
