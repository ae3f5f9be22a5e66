"""GigE Vision cameras. `arena` and `aravis` implement the transport; the other modules are shared."""
