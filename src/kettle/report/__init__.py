"""Runs as pages that work offline: a leaderboard, and a page for each problem and episode.

site.py decides what to write, in parallel.py's processes, and server.py serves it. pages.py fills
templates/ with the charts (plots.py, *_charts.py, timeline.py) and the source listings (code.py).
"""
