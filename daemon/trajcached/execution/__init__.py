"""One step: its container, its run and its record."""
