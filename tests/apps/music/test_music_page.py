"""The page of `pycasp music serve`, in headless Chromium. A missing browser is a failure."""

import shutil
import urllib.request

import av
import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

from browser_support import Page
from music_support import ALONE, RATE, collection, served, tune, write_song
from pycasp_apps.music import Library, index, store

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
AUDIO = "document.getElementById('player')"
N_SONGS = 16


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = collection(tmp_path_factory.mktemp("music"))
    write_song(path.parent / "odd.flac", tune("Bells", 8), artist=MARKUP, title=MARKUP)
    for k, ending in enumerate(["aiff", "alac.m4a", "wma"]):
        write_song(path.parent / f"Rare/Formats/0{k} {ending[:3]}.{ending}", tune("Bells", 10 + k))
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 600, 600, "rgb24"
    (picture,) = encoder.encode(av.VideoFrame.from_ndarray(np.zeros((600, 600, 3), np.uint8)))
    (path.parent / "songs/Bells/Cover.png").write_bytes(bytes(picture))
    index(path, path.parent, options=ALONE)
    return path


@pytest.fixture(scope="module")
def address(path):
    with served(path) as address:
        yield address


def opened(chromium, address, n_songs, speed=1):
    """With no queue from an earlier test, and with timers that run `speed` times as fast."""
    source = f"""sessionStorage.clear();
        const schedule = setTimeout;
        setTimeout = (work, milliseconds) => schedule(work, milliseconds / {speed});"""
    script = chromium.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": source})
    chromium.get(f"http://{address}/")
    chromium.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", script)
    (page := Page(chromium)).texts("#songs li", n_songs)
    return page


@pytest.fixture
def page(chromium, address):
    yield opened(chromium, address, N_SONGS)
    assert [line for line in chromium.get_log("browser") if "favicon" not in line["message"]] == []


def press(page, *keys):
    ActionChains(page.browser).send_keys(*keys).perform()


def is_playing(page, title):
    page.until(f"document.getElementById('playing-title').textContent === {title!r}")
    page.until(f"{AUDIO}.currentTime > 0 && !{AUDIO}.paused")


def test_a_search_leads_to_recommendations(page, path):
    page.find("#search").send_keys("bjork cafe")
    assert page.texts("#songs .title", 1) == ["Café Noir"]
    page.find("#songs .similar").click()
    expected = Library(path).recommend(artist="Björk Flute", title="Café Noir", top=20)
    assert page.texts("#recommendations .title", 15) == [song.title for song in expected]
    page.find("#other-artists").click()
    assert "Björk Flute" not in page.texts("#recommendations .artist", 12)


def test_every_format_plays_in_turn_and_can_be_sought_in(page):
    titles = page.texts("#songs .title", N_SONGS)[-7:]
    assert titles == ["aif", "ala.alac", "wma", "Dawn", "Café Noir", "Rain", "Zero"]
    page.find("#songs li:nth-last-child(7) .play").click()
    for title in titles:
        is_playing(page, title)
        page.until(f"{AUDIO}.seekable.length && {AUDIO}.seekable.end(0) > 5.8")
        page.run(f"{AUDIO}.currentTime = {AUDIO}.duration - 0.1")
    page.until(f"{AUDIO}.ended")


def test_a_mix_of_a_chosen_length_is_saved_and_outlives_reloading(page, path):
    page.find("#search").send_keys("bells dawn")
    page.texts("#songs li", 1)
    page.find("#songs .similar").click()
    page.texts("#recommendations li", 15)
    page.find("[name=top] option").click()
    titles = page.texts("#recommendations .title", 10)
    with urllib.request.urlopen(page.find("#save-mix").get_attribute("href")) as response:
        saved = response.read().decode().splitlines()[2::2]
    assert saved == [str(s.path) for s in Library(path).recommend(artist="Bells", title="Dawn")]

    page.browser.refresh()
    assert page.texts("#recommendations .title", 10) == titles
    assert page.texts("#songs .title", 1) == ["Dawn"]
    page.find("#songs .artist").click()
    assert page.texts("#seeds button", 2) == ["Dawn", "Bells"]
    page.browser.back()
    assert page.texts("#seeds button", 1) == ["Dawn"]
    page.until("document.querySelector('#songs img').naturalWidth === 256")


def test_the_keyboard_is_enough_and_the_queue_outlasts_its_list(page):
    focus = "return [document.activeElement.closest('ul, ol').id, document.activeElement.ariaLabel]"
    page.find("#search").send_keys("saws", Keys.ENTER)
    page.texts("#songs li", 4)
    page.until("document.activeElement.matches('.play')")
    press(page, Keys.DOWN, Keys.ENTER, "s")
    is_playing(page, "Café Noir")
    page.texts("#recommendations li", 15)
    assert page.run(focus) == ["songs", "Play Café Noir by The Saws"]
    press(page, "2", Keys.END, "q", "+")
    page.texts("#recommendations li", 14)
    assert page.run(focus)[0] == "recommendations"
    assert page.texts("#queued .title", 5)[:4] == ["Dawn", "Café Noir", "Rain", "Zero"]
    for keys, title in ("n", "Rain"), ("p", "Café Noir"), (f"3{Keys.DOWN}{Keys.DELETE}", "Rain"):
        press(page, keys)
        is_playing(page, title)
    assert page.run("return navigator.mediaSession.metadata.title") == "Rain"
    assert page.run(focus) == ["queued", "Play Rain by The Saws"]


def test_a_phone_has_room_for_a_thumb(page):
    size = {"width": 390, "height": 760, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        page.find("#songs li:nth-child(2) .play").click()
        page.find("#songs .similar").click()
        page.texts("#recommendations li", 15)
        shown = "[...document.querySelectorAll('button:not(.artist), select, a, [type=range]')]"
        sides = page.run(f"return {shown}.flatMap((e) => [e.offsetWidth, e.offsetHeight])")
        assert min(filter(None, sides)) >= 44
        assert page.find("#seek").size["width"] > 250
        assert (
            page.find("#recommendations li:nth-child(5)").rect["y"] < page.find("footer").rect["y"]
        )
        assert page.run("return document.documentElement.scrollWidth") == 390

        name = page.find("#recommendations li:nth-child(3) .artist")
        title = page.find("#recommendations li:nth-child(3) .title").text
        ActionChains(page.browser).click(name).perform()
        is_playing(page, title)
        assert len(page.texts("#seeds button", 1)) == 1
        page.run("document.querySelector('#offers button').scrollIntoView()")
        page.find("#offers button").click()
        assert page.texts("#seeds button", 2)[1] == MARKUP
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_page_follows_the_library_through_a_restart_and_to_its_last_song(
    chromium, path, tmp_path
):
    copy = shutil.copy(path, tmp_path)
    with served(copy) as address:
        page = opened(chromium, address, N_SONGS, speed=10)  # It polls the server every 2 s.
    page.until("document.body.textContent.includes('does not answer')")
    with store.FORMAT.transaction(tmp_path / path.name, write=True) as database:
        rows = ((b"%d.mp3" % k, f"Z{k:03}") for k in reversed(range(234)))
        database.executemany(
            "INSERT INTO songs VALUES (NULL, ?, 0, 0, 1, ?2, ?2, '', lower(?2), '', '')", rows
        )
    with served(copy, port=address.split(":")[1]):
        assert page.texts("#songs .title", 100)[-1] == "Z083"
        assert page.find("#about").text == "songs.db · 250 songs"
        page.find("#page").send_keys(Keys.BACKSPACE, "3", Keys.ENTER)
        assert page.texts("#songs .title", 50) == [f"Z{k:03}" for k in range(184, 234)]


@pytest.mark.parametrize("part", [".title", ".play"])
def test_a_double_click_plays_and_only_the_button_pauses(page, part):
    song = page.find(f"#songs li:nth-child(2) {part}")
    for _ in range(2):
        ActionChains(page.browser).double_click(song).pause(0.6).perform()
        assert not page.run(f"return {AUDIO}.paused")
    song.click()
    assert page.run(f"return {AUDIO}.paused") == (part == ".play")


def test_a_double_click_plays_a_song_that_the_player_then_covers(page):
    page.find("#songs .enqueue").click()
    x, y = page.run("const r = toggle.getBoundingClientRect(); return [r.x + 22, r.y + 5]")
    page.find("#clear-queue").click()
    page.run("document.querySelector('main').style.gridTemplateColumns = '9fr 1fr 1fr'")
    actions = ActionChains(page.browser)
    actions.w3c_actions.pointer_action.move_to_location(int(x), int(y))
    actions.click().pause(0.1).click().perform()
    assert page.run(f"return {AUDIO}.src && !{AUDIO}.paused")


def test_a_queue_that_was_built_by_hand_can_be_brought_back(page):
    for row in (4, 2):
        page.find(f"#songs li:nth-child({row}) .enqueue").click()
    by_hand = page.texts("#queued .title", 2)
    page.find("#songs li:nth-child(3) .title").click()
    page.find("#songs li:nth-child(5) .title").click()
    page.texts("#queued li", N_SONGS)
    page.find("#undo").click()
    assert page.texts("#queued .title", 2) == by_hand

    page.find("#clear-queue").click()
    page.browser.refresh()
    page.texts("#songs li", N_SONGS)
    page.find("#undo").click()
    assert page.texts("#queued .title", 2) == by_hand
    assert not page.find("#undo").is_displayed()


def test_the_queue_and_the_mix_follow_their_songs(chromium, original, tmp_path):
    path = shutil.copytree(original.parent, tmp_path / "copy") / original.name
    songs, away = path.with_suffix(""), tmp_path / "away.flac"
    with served(path) as address:
        page = opened(chromium, address, 12, speed=10)
        for row in (1, 2, 12):
            for action in ("enqueue", "add"):
                page.run(f"document.querySelector('#songs li:nth-child({row}) .{action}').click()")
        assert page.texts("#queued .title", 3) == ["Dawn", "Café Noir", "Zero"]

        (songs / "Bells/0.flac").rename(away)
        page.find("#queued .play").click()
        page.run(f"{AUDIO}.dispatchEvent(new Event('error'))")  # It may have the file already.
        assert page.texts("#queued .lost .trouble", 1) == ["Its file has gone."]
        away.rename(songs / "Bells/0.flac")
        page.texts("#queued .lost", 0)

        (songs / "Bells/0.flac").unlink()
        (songs / "The Saws").rename(songs / "A")
        path.unlink()
        index(path, songs, options=ALONE)
        page.until("document.querySelector('#queued li:last-child .title').title.includes('/A/')")
        assert page.texts("#queued .lost .trouble", 1) == ["It is no longer in the library."]
        page.until("document.querySelector('#seeds').textContent.endsWith('libraryCafé NoirZero')")
        page.texts("#recommendations li", 9)
        with urllib.request.urlopen(page.find("#save-queue").get_attribute("href")) as response:
            assert response.headers.get_filename().endswith(".m3u8")
            saved = response.read().decode().splitlines()[2::2]
        assert saved == [str(songs / "Bells/1.mp3"), str(songs / "A/3.m4a")]
    chromium.get("about:blank")
    chromium.get_log("browser")


def write_video(path, samples):
    """With AC-3 sound, which Chromium lacks."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 1, width=64, height=64)
        sound = container.add_stream("ac3", 48000, layout="mono")
        for _ in range(6):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))))
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux(video.encode(None) + sound.encode(frame) + sound.encode(None))


def test_a_video_is_heard_and_movements_can_be_told_apart(chromium, tmp_path):
    work = "Symphony No. 9 in E minor, Op. 95, From the New World, as it was revised in 1893"
    for k, more in enumerate([{"track": "1"}, {"track": "2"}, {}]):
        write_song(tmp_path / f"{k}.flac", tune("Bells", k, 2), artist="A", title=work, **more)
    write_video(tmp_path / "video.mp4", tune("The Saws", 0))
    index(tmp_path / "songs.db", tmp_path, options=ALONE)
    with served(tmp_path / "songs.db") as address:
        page = opened(chromium, address, 4)
        marks = "track 1", "track 2", "2.flac"
        assert page.texts("#songs .title", 4) == [*(f"{work} ({mark})" for mark in marks), "video"]
        title = "document.querySelector('#songs .title')"
        assert page.run(f"return {title}.scrollWidth <= {title}.clientWidth")
        page.find("#songs li:last-child .play").click()
        is_playing(page, "video")
        assert page.run(f"return {AUDIO}.webkitAudioDecodedByteCount") > 0
        chromium.get("about:blank")


def test_tags_are_shown_as_text(page):
    page.find("#search").send_keys("onerror")
    assert page.texts("#songs .title", 1) == [MARKUP]
    page.find("#songs .play").click()
    page.find("#songs .artist").click()
    assert page.texts("#seeds button", 1) == page.texts("#playing-title", 1) == [MARKUP]
    assert (page.texts("img[onerror], b", 0), page.browser.title) == ([], "PyCASP music")
