"""Turns a corpus into batches: the stored reply trees, the sample styles and the loader."""
