"""Running a network fast and repeatably: devices, tiles, CUDA graphs and compiling."""
