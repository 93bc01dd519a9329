"""The figures of many episodes, with no HTML.

reading.py turns each log into a summary.py, with its headline.py. boards.py groups the summaries,
figures.py and estimators.py score them, and columns.py titles the scores. tables.py prints them,
and files.py writes JSON and CSV.
"""
