"""The client's side of training, and its plug-ins for PyTorch."""
