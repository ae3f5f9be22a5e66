"""Files and recordings through the frame processor: fuse, stokes and replay."""
