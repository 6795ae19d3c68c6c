"""The files and payloads that we read and write."""
