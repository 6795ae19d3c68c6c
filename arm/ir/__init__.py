"""The graph that every stage reads and writes, and what builds, checks, prints and runs one."""
