"""`torchld fix` is a client of the check. It offers only a lock that the check has passed."""
