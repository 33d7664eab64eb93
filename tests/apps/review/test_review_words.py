"""Correcting words, and reviewing a folder, in headless Chromium."""

import json
import shutil
import time

import docx
import pytest
from selenium.webdriver import ActionChains, Keys

from browser_support import Page
from pycasp import Turn, read_turns, write_turns
from pycasp_apps.common.results import Results
from pycasp_apps.diarization.series import Series
from pycasp_apps.transcripts import Transcript
from support import DEMO, serving

pytestmark = pytest.mark.browser

AUDIO = "document.querySelector('audio')"
TURNS = [Turn(1, 9, "person_1"), Turn(10, 20, "person_2"), Turn(21, 29, "person_1")]
SAID = ["Good morning Anne Lee.", "Anne Lee is planning a bridge.", "Which bridge?"]


def document():
    segments = []
    for (start, _, speaker), text in zip(TURNS, SAID, strict=True):
        words = [
            {
                "word": f" {x}",
                "start": start + k,
                "end": start + k + 0.8,
                "probability": 0.2 if x == "planning" else 1,
            }
            for k, x in enumerate(text.split())
        ]
        segments.append(
            {
                "start": start,
                "end": words[-1]["end"],
                "text": f" {text}",
                "speaker": speaker,
                "words": words,
            }
        )
    turns = [x._asdict() | {"confidence": sure} for x, sure in zip(TURNS, [1, 1, 0.5], strict=True)]
    return {"segments": segments, "turns": turns}


class Editor(Page):
    def press(self, *keys):
        ActionChains(self.browser, 0).send_keys(*keys).perform()

    def text(self):
        lines = "[...document.querySelectorAll('#transcript div')]"
        return self.run(f"return {lines}.map((x) => x.textContent.trim().replace(/ +/g, ' '))")

    def open(self, name):
        self.browser.get(f"http://{self.address}/")
        self.texts("#rows a", 3)
        self.browser.find_element("partial link text", name).click()
        self.until("document.querySelector('#transcript span')")

    def word(self, text):
        return self.browser.find_element("xpath", f"//*[@id='transcript']//span[.='{text}']")

    def marked(self):
        return self.run("return document.querySelector('.now')?.textContent")

    def save(self):
        self.find("#save").click()
        self.until("document.getElementById('status').textContent.startsWith('Saved')")
        words = Transcript(self.results / "a.json").phrases()
        return [(x.speaker, " ".join(x.text.split())) for x in words]


@pytest.fixture
def page(_browser, tmp_path):
    (sounds := tmp_path / "sounds").mkdir()
    (folder := tmp_path / "results").mkdir()
    results, series = Results(force=False), Series(folder, "")
    for name in "abc":
        shutil.copy(DEMO, sounds / f"{name}.opus")
    for name in "ab":
        write_turns(path := folder / f"{name}.rttm", {name: TURNS})
        text = path.read_text()
        path.unlink()
        results.write(path, text, "recipe")
        results.write(folder / f"{name}.json", json.dumps(document()), "recipe")
        series.put(path.relative_to(folder), Transcript(document()).turns, "recipe", name)
    _browser.get_log("browser")
    with serving("review", sounds, folder) as address:
        editor = Editor(_browser)
        editor.address, editor.results = address, folder
        editor.open("a.opus")
        yield editor
        editor.run("document.activeElement.blur(); localStorage.clear()")
        assert [x for x in _browser.get_log("browser") if x["source"] != "network"] == []
        _browser.get("about:blank")


def test_words_and_turns_share_one_undo_and_one_save_and_typing_fires_no_shortcut(page):
    page.word("morning").click()
    page.word("morning").click()
    page.press("and sad day 1", Keys.TAB, Keys.BACKSPACE, Keys.ENTER)
    page.press("2")
    assert page.text()[0].startswith("Good and sad day 1 Lee.")
    assert page.save() == [
        ("person_2", "Good and sad day 1 Lee."),
        ("person_2", SAID[1]),
        ("person_1", SAID[2]),
    ]
    assert json.loads((page.results / "a.json.orig").read_text()) == document()
    page.browser.refresh()
    page.until("document.querySelector('#transcript .corrected')")
    page.press("z", "z")
    assert page.save()[0] == ("person_1", "Good and sad day 1 Anne Lee.")
    assert read_turns(page.results / "a.rttm") == {"a": TURNS}


def test_find_plays_each_match_and_replace_takes_whole_words_in_one_edit(page):
    page.press("f", "anne lee", Keys.ENTER, Keys.ENTER)
    assert (page.find("#found").text, page.marked()) == ("2 of 2", "Anne")
    assert page.run(f"return !{AUDIO}.paused && {AUDIO}.currentTime >= 9")
    page.find("#replacement").send_keys("Ann Li")
    page.find("#replace-all").click()
    assert page.text()[:2] == ["Good morning Ann Li.", "Ann Li is planning a bridge."]
    page.find("#find").send_keys(Keys.CONTROL, "a", Keys.NULL, "ann")
    page.find("#replacement").send_keys(Keys.CONTROL, "a", Keys.NULL, "Bo")
    page.find("#replace-all").click()
    assert page.text()[:2] == ["Good morning Bo Li.", "Bo Li is planning a bridge."]
    for _ in range(2):
        page.find("#undo").click()
    assert page.text() == SAID


def test_doubts_come_in_order_and_the_playing_word_is_marked_at_any_speed(page):
    page.press("d")
    assert page.marked() == "planning"
    page.press("e", "building", Keys.ENTER, "d")
    assert page.text()[1] == "Anne Lee is building a bridge."
    assert (page.find("#which").text, page.marked()) == ("3 of 3", "Which")
    page.press(">", ">")
    page.until("document.querySelector('.now').textContent === 'bridge?'")
    assert (page.run(f"return {AUDIO}.playbackRate"), page.find("#speed").text) == (1.5, "1.5×")  # noqa: RUF001


def test_times_are_typed_as_shown_and_one_tab_reaches_the_next_name(page):
    assert page.find("#end").get_attribute("value") == "0:09.0"
    page.find("#end").send_keys(Keys.CONTROL, "a", Keys.NULL, "0:08,25", Keys.ENTER)
    page.press("r", "Ann", Keys.TAB, "Bo", Keys.ENTER)
    assert [name for name, _ in page.save()] == ["Ann", "Bo", "Ann"]
    assert read_turns(page.results / "a.rttm")["a"][0] == Turn(1, 8.25, "Ann")


def test_export_has_the_edits_that_are_not_yet_saved(page, tmp_path):
    page.browser.execute_cdp_cmd(
        "Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    page.press("e", "Fine", Keys.ENTER, "r", "Ann", Keys.ENTER)
    page.find("#export").click()
    page.find("#menu button").click()
    deadline = time.monotonic() + 30
    while not (tmp_path / "a.docx").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (
        docx.Document(tmp_path / "a.docx").paragraphs[3].text
        == "00:01\tAnn: Fine morning Anne Lee."
    )


def test_the_folder_shows_states_offers_a_linked_name_and_plays_a_hit(page):
    page.press("r", "Ann", Keys.ENTER)
    page.save()
    page.find("#back").click()
    assert page.texts(".state", 3) == ["Corrected", "Transcribed", "Not begun"]
    page.find("#words").send_keys("which", Keys.ENTER)
    assert page.texts("#rows p", 2) == ["Ann: Which bridge?", "person_1: Which bridge?"]
    page.find("#rows li:last-child a").click()
    page.until("document.querySelector('.now')?.textContent === 'Which'")
    page.until("document.querySelector('.offer:not([hidden])')")
    assert page.find("#recording").text == "b.opus"
    page.find(".offer:not([hidden])").click()
    assert page.find(".name").get_attribute("value") == "Ann"
