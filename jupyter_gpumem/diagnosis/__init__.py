"""Diagnose the GPU errors of this process, and carry out their remedies."""
