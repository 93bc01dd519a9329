"""The figures of many episodes, with no HTML.

reading.py turns each log into a summary.py, with its headline.py; coverage.py counts what has no
log. boards.py groups the summaries, figures.py and estimators.py score them, comparisons.py weighs
the top rows, and columns.py titles the scores. tables.py prints them, and files.py writes JSON and
CSV.
"""
