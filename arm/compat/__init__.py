"""Compile specs and partitioners with the signatures of ExecuTorch's Arm backend, on top of our compiler."""
