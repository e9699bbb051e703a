"""The training loop, the models' tasks, their scores and the files of a run."""
