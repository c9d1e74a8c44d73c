"""Long runs that look for faults. `python -m fuzz --help` lists them, and docs/reliability.md has their results.

Each package in this folder is one part. Its docstring starts with a line that describes it, and it defines:

- `SEEDS`, the range that the long run covers, and
- `run(seeds)`, which prints its figures and yields one line for each fault. A seed always gives the same trial.

The modules beside this one are tools that the parts share. The tests in tests/fuzzing run a few seeds of each part.
"""
