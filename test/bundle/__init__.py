"""`make bundle`: everything that a GPU host without a network needs, in one file."""
