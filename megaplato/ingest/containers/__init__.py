"""From bytes to lines and records: archives, compression, encodings, tables, JSON and Parquet. None makes messages."""
