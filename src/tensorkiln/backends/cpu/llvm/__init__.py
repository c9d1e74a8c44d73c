"""From the loop-level IR to linked machine code. A warm start imports none of this."""
