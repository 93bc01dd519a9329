"""What a call ran (`watch`): PyTorch's `operators`, in other `threads` too, the solution's
`own_calls`, and the `flow` of their results.
"""
