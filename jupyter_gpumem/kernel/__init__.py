"""Connect everything to IPython: hooks, magics and the state file."""
