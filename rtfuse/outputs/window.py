"""The `[window]` output: a local window or full-screen display. SDL works without a desktop."""

from __future__ import annotations

import importlib
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from rtfuse.config.operator import WindowConfig
from rtfuse.errors import InputError
from rtfuse.frame import FusedFrame, Image8, get_size_wh
from rtfuse.imaging.colour import to_bgr
from rtfuse.imaging.overlay import draw_banner, resize_to_fit
from rtfuse.outputs.base import Output, OutputContext
from rtfuse.outputs.controls import Views
from rtfuse.protocols import Reporter
from rtfuse.runtime.threads import SinkThread

if TYPE_CHECKING:
    import pygame

_WINDOW_SIZE_WH = (1000, 800)
_POLL_INTERVAL_S = 0.05
_STALE_TIMEOUT_S = 1.5


class WindowOutput(Output[WindowConfig]):
    def __init__(self, config: WindowConfig, context: OutputContext) -> None:
        super().__init__(config, context)
        self._window = Window(config, context.controls.views, context.reporter, context.controls.stop)

    def open(self, stack: ExitStack) -> None:
        stack.enter_context(self._window)
        self._context.channels.fused_frames.subscribe(self._window.write)


class Window(SinkThread):
    """A `Sink[FusedFrame]` that shows the latest frame. Keys: V next view, F full screen, Q quit."""

    def __init__(self, config: WindowConfig, views: Views, reporter: Reporter, stop_rig: Callable[[], None]):
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        try:
            importlib.import_module("pygame")
        except ImportError as error:
            raise InputError(
                f"[window] needs pygame-ce ({error}); install rtfuse with its `window` extra"
            ) from error
        if config.view not in views.names:
            raise InputError(
                f"[window] view = {config.view!r} is unknown; choose from {', '.join(views.names)}"
            )
        super().__init__("window", reporter)
        self._view, self._fullscreen = config.view, config.fullscreen
        self._views, self._stop_rig = views, stop_rig
        self._latest_frame: FusedFrame | None = None
        self._frame_event = threading.Event()
        self._open_result: queue.SimpleQueue[InputError | None] = queue.SimpleQueue()

    def __enter__(self) -> Window:
        super().__enter__()
        if error := self._open_result.get():
            raise error
        return self

    def write(self, frame: FusedFrame, /) -> None:
        if self._frame_event.is_set():
            self._reporter.count_drop("window.behind")
        self._latest_frame = frame
        self._frame_event.set()

    def _run(self) -> None:
        """Open, draw and close the display, all on this thread as SDL requires."""
        import pygame

        try:
            pygame.display.init()
            if pygame.display.get_driver() == "offscreen" and "SDL_VIDEODRIVER" not in os.environ:
                raise pygame.error("no display was found")
            self._set_display_mode()
        except pygame.error as error:
            hint = "set DISPLAY, give this user the video and render groups, or remove [window]"
            self._open_result.put(InputError(f"cannot open a window: {error}; {hint}"))
            self.begin_closing()
            return
        self._open_result.put(None)
        try:
            self._show_frames()
        except pygame.error as error:
            self._reporter.raise_alarm(
                "window", f"the display was lost ({error}); restart rtfuse to get it back"
            )
            self.begin_closing()
        finally:
            pygame.display.quit()

    def _show_frames(self) -> None:
        import pygame

        last_frame_s = time.monotonic()
        while not self._is_closing:
            for event in pygame.event.get():
                self._handle_event(event)
            if has_new_frame := self._frame_event.wait(_POLL_INTERVAL_S):
                self._frame_event.clear()
                last_frame_s = time.monotonic()
            if self._latest_frame and (has_new_frame or time.monotonic() - last_frame_s > _STALE_TIMEOUT_S):
                self._draw_image(
                    self._views.render(self._view, self._latest_frame), is_stale=not has_new_frame
                )

    def _set_display_mode(self) -> None:
        import pygame

        pygame.display.set_mode(
            *(((0, 0), pygame.FULLSCREEN) if self._fullscreen else (_WINDOW_SIZE_WH, pygame.RESIZABLE))
        )
        pygame.display.set_caption("rtfuse")
        pygame.mouse.set_visible(not self._fullscreen)

    def _handle_event(self, event: pygame.event.Event) -> None:
        import pygame

        key = event.key if event.type == pygame.KEYDOWN else None
        if event.type == pygame.QUIT or key in (pygame.K_q, pygame.K_ESCAPE):
            self._stop_rig()
        elif key == pygame.K_v:
            names = list(self._views.names)
            self._view = names[(names.index(self._view) + 1) % len(names)]
        elif key == pygame.K_f:
            self._fullscreen = not self._fullscreen
            self._set_display_mode()

    @staticmethod
    def _draw_image(image: Image8, is_stale: bool) -> None:
        import pygame

        screen = pygame.display.get_surface()
        assert screen is not None
        resized = np.ascontiguousarray(to_bgr(resize_to_fit(image, screen.get_size())))
        if is_stale:
            draw_banner(resized, "NOT LIVE: no new frame")
        surface = pygame.image.frombuffer(resized.data, get_size_wh(resized), "BGR")
        screen.fill("black")
        screen.blit(surface, surface.get_rect(center=screen.get_rect().center))
        pygame.display.flip()
