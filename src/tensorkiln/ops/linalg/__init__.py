"""Linear algebra as HLO loops. Every algorithm here takes a stack of matrices, of rank 3."""
