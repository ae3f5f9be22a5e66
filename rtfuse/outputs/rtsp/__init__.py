"""The built-in RTSP server: RFC 2326, with H.264 over RTP as in RFC 6184."""
