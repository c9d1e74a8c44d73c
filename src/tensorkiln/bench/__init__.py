"""What `tensorkiln bench` measures, and how."""
