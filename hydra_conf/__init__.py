"""The Hydra configs, installed as `megaplato_conf`."""
