"""Operator cases as data, one table for each family of rules, and the harness that runs them."""
