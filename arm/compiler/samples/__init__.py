"""Which samples calibrate and check a program: a choice of those given, and what they may lack."""
