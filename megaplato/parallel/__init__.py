"""How ranks divide a model and agree with each other."""
