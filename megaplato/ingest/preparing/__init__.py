"""From messages in any order to a corpus. Joins and counts are DuckDB's, so they spill to disk at any size."""
