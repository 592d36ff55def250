"""From a corpus to batches: the stored trees, the sample layouts and the loader."""
