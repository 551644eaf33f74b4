"""Settings, the daemon's locks, and the ways in which tasks wait."""
