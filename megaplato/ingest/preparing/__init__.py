"""Builds a corpus from messages in any order. DuckDB does the joins and counts, so they can spill to disk."""
