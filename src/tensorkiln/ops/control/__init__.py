"""Constants, calls, branches and loops."""
