"""PyTorch code: operators, layers, networks and objectives."""
