"""What all backends share: the loop-level IR, element functions, the schedule and the buffer plan."""
