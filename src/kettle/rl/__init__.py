"""Training on kettle's verdicts. `reward` says what one is worth, `reward_function` grades raw
completions, `environment` and `actions` play whole episodes, and `trajectories` exports them.
"""
