"""The page of `pycasp review`, in headless Chromium."""

import json

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from browser_support import Page
from pycasp import Turn, read_turns, write_turns
from support import DEMO, serving

pytestmark = pytest.mark.browser

TURNS = [Turn(1, 9, "a"), Turn(10, 20, "b"), Turn(19, 28, "c"), Turn(29, 34, "a")]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
AUDIO = "document.querySelector('audio')"


class Review(Page):
    def __init__(self, browser, path):
        super().__init__(browser)
        self.path = path

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def box(self, selector):
        return self.run(f"return document.querySelector('{selector}').getBoundingClientRect()")

    def drag(self, selector, pixels):
        """By its place, since the lanes may be drawn anew at any time."""
        box, actions = self.box(selector), ActionChains(self.browser)
        middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        actions.w3c_actions.pointer_action.move_to_location(*middle)
        actions.click_and_hold().move_by_offset(pixels, 0).release().perform()

    def reload(self):
        self.browser.refresh()
        self.until("document.querySelector('.lane')")

    def lanes(self):
        return self.run("return [...document.querySelectorAll('.lane')].map((l) => l.textContent)")

    def saved(self):
        ActionChains(self.browser).key_down(Keys.CONTROL).send_keys("s").key_up(
            Keys.CONTROL
        ).perform()
        self.until("document.getElementById('status').textContent.startsWith('Saved')")
        return read_turns(self.path)["conversation"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    write_turns(folder / "turns.rttm", {"conversation": TURNS})
    segments = [{"start": a, "end": b, "text": f" {MARKUP} at {a}."} for a, b, _ in TURNS]
    (folder / "words.json").write_text(json.dumps({"segments": segments}))
    files = folder / "turns.rttm", "--transcript", folder / "words.json"
    with serving("review", DEMO, *files) as address:
        yield address, files[0]


@pytest.fixture
def page(chromium, served):
    address, path = served
    write_turns(path, {"conversation": TURNS})
    chromium.get(f"http://{address}/")
    page = Review(chromium, path)
    page.until("document.querySelector('.lane')")
    yield page
    page.run("sessionStorage.clear(); localStorage.clear()")
    assert [entry for entry in chromium.get_log("browser") if "409" not in entry["message"]] == []


def test_everything_can_be_done_from_the_keyboard(page):
    page.press("r", "Ann Lee", Keys.ENTER)
    page.press(Keys.DOWN, *[Keys.RIGHT] * 4, "s", "1")  # b's turn, from 14 s, goes to Ann Lee.
    page.press(Keys.DOWN, Keys.RIGHT, Keys.RIGHT, "[", "n")
    page.press(Keys.DOWN, Keys.DELETE, *[Keys.RIGHT] * 11, "a")
    assert page.saved() == [
        Turn(1, 9, "Ann Lee"),
        Turn(10, 14, "b"),
        Turn(14, 20, "Ann Lee"),
        Turn(21, 28, "speaker_4"),
        Turn(40, 42, "Ann Lee"),
    ]
    page.press(*"z" * 7)
    assert page.saved() == TURNS


def test_an_edge_is_dragged_and_speakers_are_merged_with_the_pointer(page):
    page.drag(".lane:nth-child(2) .turn", 0)
    page.drag(".handle[data-edge=start]", 0.3 * page.box(".chosen")["width"])
    Select(page.find("#speakers li:nth-child(3) .merge")).select_by_value("b")
    assert page.lanes() == ["a", "b"]
    assert page.saved() == [TURNS[0], (pytest.approx(13, abs=0.15), 28, "b"), TURNS[3]]


def test_a_turn_and_a_sample_play_and_stop(page):
    page.find("#speakers li:nth-child(3) .sample").click()
    page.until(f"{AUDIO}.currentTime > 19 && {AUDIO}.currentTime < 25")
    page.find("#end").send_keys(Keys.CONTROL, "a", Keys.NULL, "19.5", Keys.ENTER)
    page.find("#play-turn").click()
    page.until(f"{AUDIO}.paused && {AUDIO}.currentTime >= 19.5")
    assert page.run(f"return {AUDIO}.currentTime") < 20.5


def test_names_are_text_and_the_transcript_follows_them(page):
    page.press("r", MARKUP, Keys.ENTER)
    page.until(f"document.querySelector('#transcript b')?.textContent === {json.dumps(MARKUP)}")
    assert page.texts("#transcript b", 4) == [MARKUP, "b", "c", MARKUP]
    assert page.texts("#transcript span", 4)[1] == f"{MARKUP} at 10."
    assert (page.texts("img", 0), page.lanes()[0], page.saved()[0].speaker) == ([], MARKUP, MARKUP)


def test_a_reload_loses_neither_an_edit_nor_its_undo(page):
    page.press("2", "r", "Bob", Keys.ENTER)
    page.reload()
    assert page.saved()[:2] == [Turn(1, 9, "Bob"), Turn(10, 20, "Bob")]
    page.reload()
    page.press("zz")
    assert page.saved() == TURNS


def test_a_change_made_meanwhile_is_not_overwritten_even_after_a_reload(page):
    page.press("r", "mine", Keys.ENTER)
    write_turns(page.path, {"conversation": [Turn(0, 1, "theirs")]})
    for _ in range(2):
        page.find("#save").click()
        page.until("!document.getElementById('problem').hidden")
        page.reload()
    page.find("#save-copy").click()
    page.until("document.getElementById('status').textContent.includes('turns.copy.rttm')")
    assert read_turns(page.path.with_name("turns.copy.rttm"))["conversation"][0].speaker == "mine"
    page.find("#take-theirs").click()
    page.texts(".lane", 1)
    assert page.saved() == [Turn(0, 1, "theirs")]


def test_it_fits_a_phone(page):
    size = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        page.reload()
        controls = (
            "[...document.querySelectorAll('button, select, .name')].filter((c) => c.offsetParent)"
        )
        boxes = page.run(f"return {controls}.map((each) => each.getBoundingClientRect())")
        assert page.run("return document.documentElement.scrollWidth") == 360
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert len(boxes) > 20
    assert all(min(box["width"], box["height"]) >= 44 and box["right"] <= 360 for box in boxes)
