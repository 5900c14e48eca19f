"""One trainer for each kind of process. The loop advances any of them, round by round."""
