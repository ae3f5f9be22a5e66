"""The monitor page, in Chromium."""

import base64
import re
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import rtfuse
from rtfuse.config import load_rig
from rtfuse.formats.calibration import load_calibration
from tests.support.requirements import require_program
from tests.support.rigs import SMALL_CAMERAS, write_rig
from tests.support.waiting import find_free_port, wait_until

expect.set_options(timeout=60_000)

STATIC_MASK = np.zeros((160, 200), bool)
STATIC_MASK[:60] = STATIC_MASK[128:, :60] = True  # the roofs and the car
READ_THUMBNAIL_JS = """() => {
    const copy = new OffscreenCanvas(200, 160).getContext("2d");
    copy.drawImage(document.querySelector("#screen > :is(canvas, video):not([hidden])"), 0, 0, 200, 160);
    const { data } = copy.getImageData(0, 0, 200, 160);
    return btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join(""));
}"""


@pytest.fixture(scope="module")
def browser():
    resolver_rules = "MAP gate.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = [f"--host-resolver-rules={resolver_rules}", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=flags)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 900, "height": 600})
    page.set_default_timeout(60_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error.message))
    yield page
    page.close()
    assert not errors


def open_page(page, url):
    page.goto(url)
    expect(page.locator("#stale")).to_be_hidden()
    expect(page.get_by_role("button", name="Fused")).to_be_visible()


def read_thumbnail(page):
    pixels = np.frombuffer(base64.b64decode(page.evaluate(READ_THUMBNAIL_JS)), np.uint8)
    return pixels.reshape(160, 200, 4)[..., :3]


def assert_image_changes(page, action, pixel_count=60):
    """Call `action`, and wait until more than `pixel_count` pixels of the static region change."""
    before = read_thumbnail(page)[STATIC_MASK]
    action()
    wait_until(
        lambda: (cv2.absdiff(read_thumbnail(page)[STATIC_MASK], before).max(axis=1) > 12).sum() > pixel_count,
        60,
    )
    time.sleep(0.3)  # lets the change settle before the next comparison


@pytest.mark.parametrize("host, element", [("127.0.0.1", "canvas"), ("gate.test", "#video")])
def test_video_plays_through_webcodecs_or_mse(page, url, host, element):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    open_page(page, url.replace("127.0.0.1", host))
    expect(page.locator(element)).to_be_visible()
    for _ in range(3):
        before = read_thumbnail(page)
        wait_until(lambda before=before: cv2.absdiff(read_thumbnail(page), before).max() > 60)
    assert_image_changes(page, page.get_by_role("button", name="Thermal").click)
    assert all(host in requested_url for requested_url in requested_urls)


def test_each_view_changes_image(page, rig, url):
    open_page(page, url)
    for view in [*rig.views.names[1:], "fused"]:
        assert_image_changes(page, page.locator(f"#views [value={view}]").click)


def test_each_control_changes_image(page, rig, url):
    def find_field(name):
        return page.locator(f"[name='{name}']")

    def fill_field(name, value):
        find_field(name).fill(value)
        find_field(name).blur()

    open_page(page, url)
    assert_image_changes(page, lambda: find_field("fusion.method").select_option("blend"))
    for palette in ("white-hot", "black-hot", "ironbow", "natural"):
        assert_image_changes(
            page, lambda palette=palette: find_field("picture.palette").select_option(palette)
        )
    for name, value in [
        ("picture.shadow_lift", "1"),
        ("picture.thermal_emphasis", "1"),
        ("thermal.local_contrast", "0"),
        ("thermal.level", "15"),
        ("thermal.span", "10"),
        ("registration.nudge.thermal.x_px", "25"),
        ("picture.isotherm", "12"),
        ("picture.isotherm", ""),
    ]:
        assert_image_changes(page, lambda name=name, value=value: fill_field(name, value))
    assert_image_changes(
        page, lambda: find_field("picture.palette").select_option("warm-tint"), pixel_count=40
    )
    assert_image_changes(page, page.locator("#views [value=polarizer]").click)
    assert_image_changes(page, lambda: fill_field("picture.polarizer_deg", "90"), pixel_count=40)
    assert_image_changes(page, lambda: fill_field("polar.gamma", "2.2"))
    assert_image_changes(page, page.locator("#views [value=dolp]").click)
    assert_image_changes(page, lambda: find_field("polar.dolp_colour_map").select_option("turbo"))
    assert_image_changes(page, lambda: fill_field("polar.dolp_max", "0.1"))


def test_colour_scale_checkbox_follows_and_changes_the_rig(page, rig, url):
    open_page(page, url)
    checkbox = page.get_by_label("Colour scale")
    checkbox.check()
    wait_until(lambda: rig.settings.current()["picture"]["colour_scale"] is True)
    rig.settings.change({"picture": {"colour_scale": False}})
    expect(checkbox).not_to_be_checked()


def test_working_distance_changes_image_with_board_calibration(page, tmp_path):
    example = Path(__file__).parents[3] / "calib/example.calibration.json"
    cameras = {
        role: {"kind": "simulated", "size": list(camera.size), "rate_hz": 5}
        for role, camera in load_calibration(example).cameras.items()
    }
    sections = {"fusion": {"calibration": str(example)}, "registration": {"distance_m": 50, "drift": "off"}}
    with rtfuse.open_rig(write_rig(tmp_path, cameras, monitor={"port": 0}, **sections)) as rig:
        open_page(page, rig.urls[0])
        field = page.get_by_label("Working distance")
        expect(field).to_have_value("50")
        field.fill("0.5")
        assert_image_changes(page, field.blur)


def test_readings_health_snapshot_and_recording(page, url):
    open_page(page, url)
    page.locator("#screen").hover()
    expect(page.locator("#readings")).to_contain_text(
        re.compile(r"Max \d+\.\d °C · Spot .* °C, DoLP .* AoLP")
    )
    expect(page.locator("#cameras")).to_contain_text("Thermallive200×160")
    expect(page.locator("#statistics")).to_contain_text("Free disk")
    with page.expect_download() as download:
        page.get_by_role("link", name="Snapshot").click()
    assert cv2.imread(str(download.value.path())).shape == (320, 400, 3)

    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    page.get_by_role("button", name="Stop recording").click()
    page.get_by_role("button", name="Play").click()
    wait_until(lambda: page.locator("dialog video").evaluate("video => video.currentTime") > 0)


def test_page_shows_rig_name_and_version(page, url):
    open_page(page, url)
    expect(page.get_by_role("heading", level=1)).to_have_text("gate <1>")
    expect(page).to_have_title("gate <1>")
    expect(page.locator("#statistics")).to_contain_text(f"Version{rtfuse.__version__}")


def test_thermal_only_rig_shows_readings_and_hides_fusion_controls(page, tmp_path):
    rig_file = write_rig(tmp_path, {"thermal": SMALL_CAMERAS["thermal"]}, monitor={"port": 0})
    with rtfuse.open_rig(rig_file) as rig:
        open_page(page, rig.urls[0])
        expect(page.locator("#state")).to_have_text("live")
        expect(page.locator("#views button")).to_have_text(["Fused", "Thermal"])
        expect(page.locator("#readings")).to_contain_text(re.compile(r"Max \d+\.\d °C"))
        for label in ("Method", "Thermal emphasis", "Shadow lift", "Polarizer angle", "Working distance"):
            expect(page.get_by_label(label)).to_be_hidden()
        assert_image_changes(page, lambda: page.get_by_label("Palette").select_option("ironbow"))


def test_page_fits_phone_viewport(page, url):
    page.set_viewport_size({"width": 375, "height": 700})
    open_page(page, url)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.locator("#screen").bounding_box()["width"] == pytest.approx(375, abs=1)


def test_page_reports_stale_video_and_reconnects(page, tmp_path, monkeypatch):
    monkeypatch.setenv("RTFUSE_PASSWORD", "open-up")
    rig_file = write_rig(tmp_path, {"polar": SMALL_CAMERAS["polar"]}, monitor={"port": find_free_port()})
    with rtfuse.open_rig(rig_file) as rig:
        open_page(page, rig.urls[0].replace("//", "//rtfuse:open-up@"))
    expect(page.locator("#stale")).to_contain_text("NOT LIVE")
    expect(page.locator("#state")).to_have_text("offline")
    with rtfuse.open_rig(rig_file):
        expect(page.locator("#stale")).to_be_hidden()
        expect(page.locator("#state")).to_have_text("live")


def get_isotherm(rig):
    return rig.settings.current()["picture"]["isotherm"]


def type_text(field, text):
    field.press("Control+a")
    field.press_sequentially(text)


def test_typed_number_is_read_correctly_or_rejected(page, rig, url):
    open_page(page, url)
    field = page.get_by_label("Isotherm")
    for text, expected in [("37,5", 37.5), (" \u22124.25 ", -4.25), ("0,125", 0.125), ("3e1", 30)]:
        type_text(field, f"{text}\n")
        wait_until(lambda expected=expected: get_isotherm(rig) == expected)
    for text in ("3-7", "8,000", "1.234,5", "1e999", "0x10", "-", "3 7"):
        type_text(field, f"{text}\n")
        expect(page.locator("#message.error")).to_contain_text(f'Isotherm: "{text}"')
        assert get_isotherm(rig) == 30
    field.press("Escape")
    expect(field).to_have_value("30")
    expect(page.locator("#message")).to_be_empty()
    field.press("ArrowUp")
    wait_until(lambda: get_isotherm(rig) == 31)


def test_save_waits_for_pending_changes_and_keeps_their_errors(page, url, rig_directory):
    held_routes = []
    open_page(page, url)
    page.route(
        "**/api/settings",
        lambda route: held_routes.append(route) if route.request.method == "PATCH" else route.continue_(),
    )
    for label, text in [("Span", "-1"), ("Level", "21"), ("Isotherm", "44")]:
        page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Save settings").click()
    for _ in range(3):
        wait_until(lambda: page.title() and held_routes)  # a Playwright call dispatches the route handlers
        held_routes.pop().continue_()
    expect(page.locator("#message.error")).to_contain_text(
        re.compile("thermal.span = -1.*other settings were saved")
    )
    saved = load_rig(rig_directory / "rig.toml")
    assert (saved.thermal.level, saved.thermal.span, saved.picture.isotherm) == (21, None, 44)

    page.unroute("**/api/settings")
    page.get_by_label("Span").fill("9")
    page.get_by_role("button", name="Save settings").click()
    expect(page.locator("#message")).to_contain_text("Saved in")
    assert load_rig(rig_directory / "rig.toml").thermal.span == 9


def test_focused_field_follows_other_clients_unless_it_is_being_edited(page, rig, url):
    open_page(page, url)
    field = page.get_by_label("Isotherm")
    type_text(field, "20\n")
    wait_until(lambda: get_isotherm(rig) == 20)
    field.press("Control+a")
    rig.settings.change({"picture": {"isotherm": 31.5}})
    expect(field).to_have_value("31.5")
    page.keyboard.type("4")  # replaces the text, which is still selected
    rig.settings.change({"picture": {"isotherm": 32, "palette": "ironbow"}})
    expect(page.get_by_label("Palette")).to_have_value("ironbow")
    expect(field).to_have_value("4")
