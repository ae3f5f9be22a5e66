"""Sending the output to an RTSP, RTMP or SRT server."""
