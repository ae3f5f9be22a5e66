"""The outputs of a rig: RTSP, publishing, recording, the monitor and the window. See `registry`."""
