"""Read the world: PyTorch, NVML, processes and IPython. The only home of private APIs."""
