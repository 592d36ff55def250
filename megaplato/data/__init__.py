"""From text files to packed batches."""
