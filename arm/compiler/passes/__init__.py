"""Rewrites that serve any target."""
