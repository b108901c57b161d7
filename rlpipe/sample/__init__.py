"""The small log and pipeline file that `rlpipe init` starts a project with."""
