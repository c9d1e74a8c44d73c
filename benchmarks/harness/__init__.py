"""What the benchmark commands share: cases, runtimes, worker processes and tables."""
