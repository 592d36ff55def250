"""From bytes to lines and records: compression, encodings, tables and JSON. Nothing here knows of dialogue."""
