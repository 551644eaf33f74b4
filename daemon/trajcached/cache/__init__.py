"""What may be reused, and the evidence for that."""
