"""Reports how a run is going: metrics, W&B, the dashboard, curves and profiles."""
