"""XLA's general operations, built from the primitives. The `Xla*` ops and StableHLO share them."""
