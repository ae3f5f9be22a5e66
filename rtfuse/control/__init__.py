"""The views and live settings of a running rig."""
