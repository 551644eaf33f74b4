"""What callers record about rollouts, and the export of history.

`book` stores records, `verifiers` makes them by running commands, and `export` shows the store to the
Bundle library.
"""
