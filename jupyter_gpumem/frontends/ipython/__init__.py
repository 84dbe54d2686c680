"""Connect a session to IPython: its hooks, magics, output, widget and state file."""
