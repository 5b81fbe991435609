"""Data: generated problems, and users' own files."""
