"""What PyTorch has to see of a call: operators, autograd, torch.compile and tensor subclasses."""
