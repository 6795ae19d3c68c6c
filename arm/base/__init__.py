"""Errors, files, targets and options. Nothing here imports torch, so that flags are checked at once."""
