"""The settings that can change while a rig runs. They have the rig file's own sections and keys."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rtfuse.config import FusionConfig, RigConfig, ThermalConfig, parse_rig
from rtfuse.config.operator import PictureConfig
from rtfuse.config.polar import PolarDisplayConfig
from rtfuse.config.registration import ManualOffset, RegistrationConfig
from rtfuse.config.toml_edit import patch_toml
from rtfuse.errors import InputError
from rtfuse.formats.files import write_atomically
from rtfuse.frame import select_reference_role
from rtfuse.methods.registry import list_method_specific_keys, select_method
from rtfuse.outputs.controls import Json
from rtfuse.processing.processor import FrameProcessor
from rtfuse.protocols import FusionMethod
from rtfuse.runtime.channels import Channel
from rtfuse.schema import Section, read_text, validate_model


class _LiveFusionSection(Section):
    method: str = "generator"


class _LiveSections(Section):
    fusion: _LiveFusionSection = _LiveFusionSection()
    picture: PictureConfig = PictureConfig()
    thermal: ThermalConfig = ThermalConfig()
    polar: PolarDisplayConfig = PolarDisplayConfig()
    registration: RegistrationConfig = RegistrationConfig()


class LiveSettings:
    """Implements `RigSettings`. Any thread may call it.

    Each change is applied to `processor` and published on `changes`, where null marks a key of the rig
    file's `[fusion]` that does not apply to the current method.
    """

    def __init__(
        self,
        config: RigConfig,
        rig_file: Path | None,
        processor: FrameProcessor,
        open_method: Callable[[FusionConfig], FusionMethod],
        changes: Channel[Mapping[str, Any]],
    ) -> None:
        self._rig_file, self._processor, self._open_method = rig_file, processor, open_method
        self._initial_fusion, self._changes = config.fusion, changes
        self._warped_roles = set(config.cameras) - {select_reference_role(config.cameras)}
        self._lock = threading.Lock()
        self._sections = _LiveSections(
            fusion=_LiveFusionSection(method=config.fusion.method),
            picture=config.picture,
            thermal=config.thermal,
            polar=config.polar.get_display(),
            registration=config.registration,
        )
        self._saved = self.current()

    def current(self) -> Json:
        return self._sections.model_dump(mode="json")

    def change(self, patch: Mapping[str, Any]) -> None:
        with self._lock:
            merged = self.current()
            _apply_merge_patch(merged, patch)
            sections = validate_model(_LiveSections, merged, "settings")
            if sections.registration.drift != self._sections.registration.drift:
                raise InputError("registration.drift cannot change while the rig runs; edit the rig file")
            for role, offset in sections.registration.nudge.items():
                if role not in self._warped_roles and offset != self._sections.registration.nudge.get(role):
                    raise InputError(
                        f"registration.nudge.{role}: the {role} camera is not warped, so it takes no nudge"
                    )
            fusion = initial = self._initial_fusion
            if sections.fusion.method != initial.method:
                fusion = select_method(initial, sections.fusion.method)
            if sections.fusion != self._sections.fusion:
                self._processor.replace_method(self._open_method(fusion))
            self._sections = sections
            self._processor.settings = replace(
                self._processor.settings,
                picture=sections.picture,
                thermal=sections.thermal,
                polar=self._processor.settings.polar.replace_display(sections.polar),
                registration=sections.registration,
            )
            cleared_keys = set(list_method_specific_keys(initial)) - set(list_method_specific_keys(fusion))
            fusion_section = {"method": fusion.method, **dict.fromkeys(cleared_keys)}
            self._changes.publish({**self.current(), "fusion": fusion_section})

    def save(self) -> Path:
        """Write only the changed keys, which preserves comments and edits made since the rig started."""
        if self._rig_file is None:
            raise InputError("this rig has no rig file to save in; `rtfuse init` writes one")
        path = self._rig_file.resolve()
        with self._lock:
            old_text, current = read_text(path, verbatim=True), self.current()
            parse_rig(old_text, path)  # it may have been edited, and `patch_toml` needs a valid document
            text = patch_toml(old_text, _compute_save_patch(self._saved, current))
            fusion = parse_rig(text, path).fusion
            if current["fusion"] != self._saved["fusion"] and (keys := list_method_specific_keys(fusion)):
                raise InputError(
                    f"{keys[0]} in {path} belongs to the method named there; "
                    f"switch back to {self._saved['fusion']['method']} to save the rest, or edit the file"
                )
            if text != old_text:
                _replace_content(path, text)
            self._saved = current
        return self._rig_file


def _replace_content(path: Path, text: str) -> None:
    """Replace `path` atomically, with its mode and ACL, and its group and owner where that is permitted."""
    status = path.stat()
    with write_atomically(path) as temporary_path:
        with suppress(OSError):
            os.chown(temporary_path, -1, status.st_gid)
            os.chown(temporary_path, status.st_uid, -1)
        shutil.copystat(path, temporary_path)
        temporary_path.write_bytes(text.encode())


def _compute_save_patch(saved: Json, current: Json) -> Json:
    """Return the changed keys. A new nudge omits its defaults, which could overwrite an edit of the file."""
    patch, default_offset = _compute_merge_patch(saved, current), ManualOffset().model_dump()
    for role, offset in current["registration"]["nudge"].items():
        if role not in saved["registration"]["nudge"]:
            patch["registration"]["nudge"][role] = _compute_merge_patch(default_offset, offset)
    return patch


def _apply_merge_patch(target: MutableMapping[str, Any], patch: Mapping[str, Any]) -> None:
    """Apply a JSON Merge Patch (RFC 7396) in place."""
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, Mapping):
            if not isinstance(target.get(key), MutableMapping):
                target[key] = {}
            _apply_merge_patch(target[key], value)
        else:
            target[key] = value


def _compute_merge_patch(old: Json, new: Json) -> Json:
    changed_keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return {
        key: _compute_merge_patch(old.get(key) or {}, new[key])
        if isinstance(new.get(key), dict)
        else new.get(key)
        for key in changed_keys
    }
