"""From bytes to lines and records: compression, encodings, tables, JSON and Parquet. Nothing here makes messages."""
