"""The routines of linear algebra in ordinary HLO, which defines them and serves the GPU and complex matrices."""
