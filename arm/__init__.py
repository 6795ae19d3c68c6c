"""An ahead-of-time compiler from PyTorch to Arm microcontrollers and NPUs."""
