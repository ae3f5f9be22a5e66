"""System libraries that more than one package calls, through ctypes."""
