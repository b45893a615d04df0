"""What mlxrt asks of the machine: the device, files, the terminal, and tasks."""
