"""Transcendental functions of f32 and f64 numbers with any number of lanes, written in the loop-level IR.

They call no library, assume that denormals are flushed, and hold whether `k.fma` rounds once or twice. A lane's
result never depends on the other lanes. Special values are those of C. docs/math.md lists the errors.
"""

from tensorkiln.codegen.math import exponential, logarithm, powers, sigmoids, trigonometry
from tensorkiln.codegen.math.floats import FUNCTIONS
