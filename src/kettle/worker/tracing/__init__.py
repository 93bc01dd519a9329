"""What a call ran (`watch`): PyTorch's `operators`, and the solution's `own_calls`."""
