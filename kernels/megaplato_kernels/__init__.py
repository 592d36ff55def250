"""megaplato's kernels. They need only torch and Triton."""
