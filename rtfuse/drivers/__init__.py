"""Sources of frames: cameras, files and the simulator."""
