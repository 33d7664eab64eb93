"""The page of `pycasp review`, in headless Chromium."""

import contextlib
import json
import random

import numpy as np
import pytest
import soundfile
from selenium.webdriver import ActionChains, Keys

from browser_support import Page
from pycasp import Turn, read_turns, write_turns
from support import DEMO, serving

pytestmark = pytest.mark.browser

TURNS = [Turn(1, 9, "a"), Turn(10, 20, "b"), Turn(19, 28, "c"), Turn(29, 34, "a")]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
AUDIO = "document.querySelector('audio')"
NAME = "#speakers li:nth-child({}) .name".format


class Review(Page):
    def __init__(self, browser, address, path):
        super().__init__(browser)
        self.address, self.path = address, path

    def open(self):
        self.browser.get(f"http://{self.address}/")
        self.until("document.querySelector('.chosen')")

    @contextlib.contextmanager
    def another_tab(self):
        first = self.browser.current_window_handle
        self.browser.switch_to.new_window()
        try:
            self.open()
            yield
        finally:
            self.browser.close()
            self.browser.switch_to.window(first)

    @contextlib.contextmanager
    def on_a_phone(self):
        size = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        try:
            self.open()
            yield self
        finally:
            self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def press(self, *keys):
        ActionChains(self.browser, 0).send_keys(*keys).perform()

    def box(self, selector):
        found = f"document.querySelector('{selector}')"
        return self.run(f"return {found}.getBoundingClientRect()")

    def drag(self, selector, pixels):
        """By its place, since the lanes may be drawn anew at any time."""
        box = self.box(selector)
        self.drag_from(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, pixels)

    def drag_from(self, x, y, pixels=0):
        actions = ActionChains(self.browser, 0)
        actions.w3c_actions.pointer_action.move_to_location(x, y)
        actions.click_and_hold().move_by_offset(pixels, 0).release().perform()

    def click(self, selector):
        self.drag(selector, 0)

    def reload(self):
        self.browser.refresh()
        self.until("document.querySelector('.lane')")

    def problem(self, words):
        """Once it is shown, whether it can be seen."""
        self.until(f"document.getElementById('problem').innerText.includes('{words}')")
        box = self.box("#problem")
        return box["height"] > 0 and 0 <= box["top"] < box["bottom"] < self.run(
            "return innerHeight"
        )

    def lanes(self):
        return self.run("return [...document.querySelectorAll('.lane')].map((l) => l.textContent)")

    def saved(self):
        ActionChains(self.browser).key_down(Keys.CONTROL).send_keys("s").key_up(
            Keys.CONTROL
        ).perform()
        self.until("document.getElementById('status').textContent.startsWith('Saved')")
        return read_turns(self.path).get("conversation", [])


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
def unopened(_browser, served):
    """It does not go by way of a blank page, since that makes Chromium start a new renderer."""
    address, path = served
    write_turns(path, {"conversation": TURNS})
    _browser.get_log("browser")
    yield (page := Review(_browser, address, path))
    page.run("document.activeElement.blur(); localStorage.clear(); scrollTo(0, 0)")
    assert [entry for entry in _browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def page(unopened):
    unopened.open()
    return unopened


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
    page.click("#speakers li:nth-child(3) .merge")
    page.click("#menu button:nth-child(2)")
    assert page.lanes() == ["a", "b"]
    assert page.saved() == [TURNS[0], (pytest.approx(13, abs=0.15), 28, "b"), TURNS[3]]


@pytest.mark.parametrize("first", ["Mary", "c"], ids=["a new name", "a name that merges"])
def test_names_are_typed_one_after_another_without_enter(page, first):
    page.click(NAME(1))
    page.press(first)
    page.click(NAME(2))
    page.press("John")
    page.click("#save")
    names = {"a": first, "b": "John", "c": "c"}
    assert page.saved() == [turn._replace(speaker=names[turn.speaker]) for turn in TURNS]


def test_a_name_that_is_typed_one_tab_too_late_edits_nothing(page):
    page.press("r", "b", Keys.TAB, Keys.TAB, "Zoe", Keys.TAB, "Susanna2")
    assert [turn.speaker for turn in page.saved()] == ["b", "b", "Zoe", "b"]


@pytest.mark.parametrize(
    ("box", "typed", "edited"), [(NAME(1), "Ann", Turn(1, 9, "c")), ("#end", "8", Turn(1, 8, "c"))]
)
def test_a_turn_that_is_clicked_straight_after_typing_stays_one_turn(page, box, typed, edited):
    page.find(box).send_keys(Keys.CONTROL, "a", Keys.NULL, typed)
    page.click(".lane:nth-child(1) .turn")
    page.press("3")
    assert page.saved()[:2] == [edited, TURNS[1]]
    page.press("zz")
    assert page.saved() == TURNS


def test_the_chosen_turn_follows_the_playhead(page):
    page.texts("#transcript span", 4)
    page.click("#transcript p:nth-child(3) span")  # It begins while b is still speaking.
    page.press(" ", "1")
    seconds = page.run("return Number(document.getElementById('position').max)")
    wave = page.box("#waveform")
    page.drag_from(wave["x"] + wave["width"] * 15 / seconds, wave["y"] + 10)
    page.click("#split")
    middle = pytest.approx(15, abs=0.15)
    expected = [TURNS[0], (10, middle, "b"), (middle, 20, "b"), (19, 28, "a"), TURNS[3]]
    assert page.saved() == expected

    page.drag_from(wave["x"] + wave["width"] * 36 / seconds, wave["y"] + 10)
    page.press("2", Keys.DELETE)  # Nobody is speaking there.
    assert page.saved() == expected
    page.press("]", Keys.UP, *[Keys.RIGHT] * 9, " ")
    page.until("document.getElementById('which').value === '5 of 5'")
    assert page.saved()[4] == (29, pytest.approx(36, abs=0.15), "a")


@pytest.mark.parametrize(
    ("menu", "lanes"), [("#speakers .merge", ["b", "c"]), ("#speaker", ["a", "b", "c"])]
)
def test_down_shows_a_menu_s_choices_and_only_enter_takes_one(page, menu, lanes):
    page.find(menu).send_keys(Keys.DOWN)
    page.press(Keys.DOWN, Keys.DOWN, Keys.UP)
    assert page.find("#menu").is_displayed()
    assert not page.find("#undo").is_enabled()
    page.press(Keys.ENTER)
    assert (page.lanes(), page.saved()[0].speaker) == (lanes, "c" if "merge" in menu else "b")


def test_two_tabs_share_their_edits(page):
    page.press("r", "Ann", Keys.ENTER)
    with page.another_tab():
        page.press(Keys.DOWN, "r", "Bob", Keys.ENTER)
        page.saved()
        page.press(Keys.DOWN, "r", "Cy", Keys.ENTER)
    page.until("document.querySelector('.lane:nth-child(3)').textContent === 'Cy'")
    page.press(Keys.DELETE)
    assert [turn.speaker for turn in page.saved()] == ["Bob", "Cy", "Ann"]


def steps_at_random(page, rng, count):
    """Most go back and forth between the boxes and the turns, as people do."""
    anything = "main :is(button, input, .handle), #transcript span, #waveform, #undo, #redo, #save"
    typing = ["John", "b", "sa", "n", "2", "12.5", "[", "]", "r", Keys.DELETE, Keys.ENTER]
    for _ in range(count):
        if page.run(f"{AUDIO}.pause(); return document.getElementById('menu').open"):
            page.press(Keys.DOWN * rng.randrange(3), Keys.ENTER)
        kind = rng.choice([".name", ".name, #start, #end", ".turn", ".turn", anything, anything])
        found = f"[...document.querySelectorAll('{kind}')].map((e) => e.getBoundingClientRect())"
        boxes = [box for box in page.run(f"return {found}") if 0 < box["top"] < 600]
        box = rng.choice(boxes or [page.box("#undo")])
        x = min(max(box["x"] + box["width"] * rng.uniform(0.2, 0.8), 40), 1200)
        page.drag_from(x, box["y"] + box["height"] / 2, rng.choice([0, 0, 0, 30]))
        page.press(*rng.choices([*typing, Keys.TAB, Keys.TAB, Keys.DOWN], k=rng.randrange(1, 3)))
    page.run(f"{AUDIO}.pause()")


@pytest.mark.parametrize("seed", range(2))
def test_undo_restores_the_file_after_any_clicks_tabs_and_typing(unopened, seed):
    page = unopened
    original = f";; A remark.\r\n{page.path.read_text().replace('.000', '')}".encode()
    page.path.write_bytes(original)
    page.open()
    steps_at_random(page, random.Random(seed), 40)
    page.press(Keys.ESCAPE)
    page.run("document.getElementById('timeline').focus()")
    assert page.saved() != TURNS
    assert len(page.saved()) == int(page.find("#which").text.split()[-1])
    while page.find("#undo").is_enabled():
        page.press("z" * 10)
    page.saved()
    assert page.path.read_bytes() == original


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


def test_edits_outlast_a_restart_and_words_outlast_a_merge(chromium, tmp_path):
    rows = "start,end,speaker,text\n1,9,a,one\n8,12,b,two\n"
    (path := tmp_path / "conversation.csv").write_text(rows)
    soundfile.write(recording := path.with_suffix(".wav"), np.zeros(13 * 16000), 16000)
    with serving("review", recording, path) as first:
        (page := Review(chromium, first, path)).open()
        page.press("2")
    page.click("#save")
    assert page.problem("has stopped")
    port = first.split("/")[0].split(":")[1]
    with serving("review", recording, path, port=port) as page.address:
        page.click("#save")
        assert page.problem("out of date")
        with page.another_tab():
            page.saved()
    page.run("localStorage.clear()")
    assert path.read_text() == rows.replace(",a,", ",b,")


def test_a_save_beside_the_file_is_announced(unopened):
    page = unopened
    # RTTM has one column for both what was said and the spelling of a name with a space.
    page.path.write_text(page.path.read_text().replace("000 <NA>", "000 hello"))
    page.open()
    page.press("r", "Ann Lee")
    assert page.saved() == TURNS
    page.reload()
    copy = page.find("#status").text.removeprefix("Saved in ").removesuffix(".")
    assert page.problem(f"beside it, in {copy}")
    assert read_turns(page.path.with_name(copy))["conversation"][0] == Turn(1, 9, "Ann Lee")
    page.path.with_name(copy).unlink()


def test_sound_that_fails_to_load_is_reported_and_tried_again(unopened):
    page = unopened
    page.browser.execute_cdp_cmd("Network.enable", {})
    page.browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/api/sound"]})
    try:
        page.open()
        assert page.problem("sound could not be loaded")
    finally:
        page.browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": []})
    page.click("#play")
    page.until(f"document.getElementById('problem').hidden && {AUDIO}.currentTime > 1")


def test_a_refused_save_is_in_view_on_a_phone(unopened):
    with unopened.on_a_phone() as page:
        page.press("2")
        write_turns(page.path, {"conversation": TURNS[:1]})
        page.run("scrollTo(0, 9999)")
        page.click("#save")
        assert page.problem("changed by something else")
        assert page.run("return scrollY") > 200


def test_it_fits_a_phone(unopened):
    with unopened.on_a_phone() as page:
        controls = "[...document.querySelectorAll('button, .name')].filter((c) => c.offsetParent)"
        boxes = page.run(f"return {controls}.map((each) => each.getBoundingClientRect())")
        assert page.run("return document.documentElement.scrollWidth") == 360
    assert len(boxes) > 20
    assert all(min(box["width"], box["height"]) >= 44 and box["right"] <= 360 for box in boxes)
