"""What `tensorkiln inspect` writes for programs and for browsers."""
