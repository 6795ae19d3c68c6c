"""The pipeline, from a graph of ATen calls to a program of delegates."""
