"""The state of a kernel that is in no variable: modules, settings and the environment."""
