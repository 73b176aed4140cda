"""What it takes to get on with PyTorch's compiler, autocast and autograd."""
