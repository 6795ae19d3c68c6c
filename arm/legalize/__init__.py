"""Rewrites TOSA into the part of it that a target has, and says why where it cannot."""
