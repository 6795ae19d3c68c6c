"""Cases for each PyTorch operator."""
