"""The one graph type that every stage reads and writes."""
