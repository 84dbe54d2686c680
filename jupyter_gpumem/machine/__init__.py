"""The machine: NVML, processes and host memory."""
