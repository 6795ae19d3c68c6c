"""What turns a partition's TOSA graph into a delegate, for each kind of target."""
