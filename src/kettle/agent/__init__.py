"""Episodes: a model works on a problem with the tools, and every step is logged.

`plan` is what the user asks for, and `episode.Episode` plays it, for any caller. `calls` runs the
tools, `prompts` holds kettle's words, and `retries` gets one reply from a `model.ModelClient`.
`providers/` has one file for each kind of model.
"""
