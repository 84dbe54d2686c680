"""IPython, the Jupyter server and the terminal. They connect, and decide nothing."""
