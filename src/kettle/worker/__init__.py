"""What runs confined. A worker returns bytes and timestamps, never a verdict.

`main` is its loop, `session` answers each request, `caller` makes the calls, `link` talks to the
judge, and `ranks` forks one worker into several. Each folder says what it holds.
"""
