"""`trajctl doctor`: checks of this machine that need no daemon."""
