"""The frame processor, which every interface uses, with preprocessing, rendering and `Fuser`."""
