"""What turns HLO into machine code. Each backend has the interface of `base`."""
