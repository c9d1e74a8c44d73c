"""Runs HLO in NumPy: the definition of each primitive, the constant folder and the compiler's test oracle."""

from tensorkiln.hlo.evaluator import contractions, elementwise, movement, randomness
from tensorkiln.hlo.evaluator.interpreter import check_failure, evaluate, evaluate_instruction
