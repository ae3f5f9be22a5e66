"""Converting a polarization camera's raw frames to Stokes parameters and 8-bit images."""

from rtfuse.imaging.polar.images import render_stokes_images
from rtfuse.imaging.polar.measure import Stokes, stokes
from rtfuse.imaging.polar.preprocessor import PolarPreprocessor
from rtfuse.imaging.polar.views import render_view

__all__ = ["PolarPreprocessor", "Stokes", "render_stokes_images", "render_view", "stokes"]
