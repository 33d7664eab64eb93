"""The page of `pycasp music serve`, in headless Chromium. A missing browser is a failure."""

import pytest

from browser_support import Page
from music_support import ALONE, collection, served, tune, write_song
from pycasp_apps.music import Library, index

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = collection(tmp_path_factory.mktemp("music"))
    odd = write_song(path.parent / "odd.flac", tune("Bells", 8), artist=MARKUP, title=MARKUP)
    index(path, odd, options=ALONE)
    return path


@pytest.fixture(scope="module")
def address(path):
    with served(path) as address:
        yield address


@pytest.fixture
def page(chromium, address):
    chromium.get(f"http://{address}/")
    page = Page(chromium)
    page.texts("#songs li", 13)
    yield page
    assert chromium.get_log("browser") == []


def test_a_search_leads_to_recommendations(page, path):
    page.find("#search").send_keys("bjork cafe")
    assert page.texts("#songs .title", 1) == ["Café Noir"]
    page.find("#songs .similar").click()
    expected = Library(path).recommend(artist="Björk Flute", title="Café Noir", top=20)
    assert page.texts("#recommendations .title", 12) == [song.title for song in expected]
    page.find("#other-artists").click()
    assert "Björk Flute" not in page.texts("#recommendations .artist", 9)


@pytest.mark.parametrize("title", ["dawn", "cafe", "rain", "zero"])  # One in each format.
def test_a_song_plays_and_seeks(page, title):
    page.find("#search").send_keys(f"saws {title}")
    page.texts("#songs li", 1)
    page.find("#songs .play").click()
    page.until("document.getElementById('player').currentTime > 0")
    page.run("window.audio = document.getElementById('player'); audio.pause()")
    page.run("audio.currentTime = 4.5")
    page.until("!audio.seeking")
    assert page.run("return audio.currentTime") == pytest.approx(4.5, abs=0.1)


def test_tags_are_shown_as_text(page):
    page.find("#search").send_keys("onerror")
    assert page.texts("#songs .title", 1) == [MARKUP]
    page.find("#songs .play").click()
    page.find("#songs .artist").click()
    assert page.texts("#seeds button", 1) == page.texts("#playing-title", 1) == [MARKUP]
    assert (page.texts("img, b", 0), page.browser.title) == ([], "PyCASP music")
