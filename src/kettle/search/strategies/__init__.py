"""A strategy names one problem's next episodes, as a pure function of that problem's logs.

So a run that was killed goes on where it was. A new strategy is one file and a row in `table`.
"""
