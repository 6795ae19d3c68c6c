"""Rewrites of the real-valued graph that keep its meaning and lower its cost."""
