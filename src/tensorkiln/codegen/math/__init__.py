"""Transcendental functions of f32 and f64 numbers with any number of lanes, written in the loop-level IR.

They call no library, assume that denormals are flushed, and hold whether `k.fma` rounds once or twice. A lane's
result never depends on the other lanes. Special values are those of C. docs/math.md lists the errors.
"""

from tensorkiln.codegen.math.exponential import exp, expm1
from tensorkiln.codegen.math.logarithm import log, log1p
from tensorkiln.codegen.math.powers import power
from tensorkiln.codegen.math.sigmoids import erf, erfc, logistic, tanh
from tensorkiln.codegen.math.trigonometry import atan2, cos, sin, tan
