"""A fake of Lucid's arena_api 2.0.1, including its known pitfalls. Tests control it through `bench`."""
