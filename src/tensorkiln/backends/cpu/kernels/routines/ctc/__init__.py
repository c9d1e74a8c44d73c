"""The kernels of connectionist temporal classification. Threads share out the examples."""

from tensorkiln.backends.cpu.kernels.routines.ctc import beam_search, loss, paths
