"""Training loops, evaluation and the files of a run."""
