"""USB and other Video4Linux cameras.

The ioctls are called directly, since OpenCV's capture hides format fallbacks, timeouts, frame counters and
timestamps.
"""
