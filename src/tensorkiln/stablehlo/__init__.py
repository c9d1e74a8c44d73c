"""Reads StableHLO's portable artifacts, and lowers them to HLO. It knows nothing of TensorFlow.

bytes -> bytecode -> Module -> lowering, with a rule for each op -> HLO
"""
