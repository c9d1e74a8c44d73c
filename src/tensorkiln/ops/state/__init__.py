"""What lasts between requests: variables, their optimisers, tables and queues."""
