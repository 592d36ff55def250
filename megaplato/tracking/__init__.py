"""Reports a run's progress: metrics, W&B, the dashboard, curves and profiles."""
