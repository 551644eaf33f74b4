"""What of the host can change a step's outcome."""
