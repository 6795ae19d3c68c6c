"""Decides what runs where, and groups it into as few delegates as it can."""
