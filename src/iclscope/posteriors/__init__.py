"""Posteriors over the weights of any `nn.Module`."""
