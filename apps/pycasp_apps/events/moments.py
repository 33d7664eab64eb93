"""Saving a moment of a video as a clip of its own."""

from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av

from pycasp import Turn
from pycasp.io import open_container
from pycasp_apps.common import audio_files
from pycasp_apps.diarization.cutting import cut, file_name

MARGIN_SECONDS = 0.5
_FORMATS = {".mp4": "mp4", ".mov": "mov", ".webm": "webm", ".mkv": "matroska"}
_INTERLEAVED_SECONDS = 5  # How far apart the streams may run in a file.


def name_of(video: Path, start: float, end: float) -> str:
    """The name for a clip. It ends in .wav if the video has no picture."""
    with video.open("rb", buffering=0) as file:
        try:
            with open_container(file) as container:
                own = video.suffix.lower() if video.suffix.lower() in _FORMATS else ".mkv"
                ending = own if _picture(container) else ".wav"
        except av.FFmpegError:
            ending = ".wav"
    return f"{file_name(video.stem)}_{start:.1f}-{end:.1f}{ending}"


def save(video: Path, start: float, end: float, file: BinaryIO, name: Path) -> None:
    """The picture is not encoded again, so a video clip begins at the previous key frame."""
    start, end = max(start - MARGIN_SECONDS, 0), end + MARGIN_SECONDS
    if name.suffix == ".wav":
        sound = audio_files.read(video)
        cut(sound, {"": [Turn(start, end, "")]}, lambda _: audio_files.writing(file, name, sound))
        return
    try:
        with (
            video.open("rb", buffering=0) as own,
            open_container(own) as source,
            av.open(file, "w", _FORMATS[name.suffix]) as clip,
        ):
            _copy(source, clip, start, end)
    except av.FFmpegError as error:
        raise ValueError(
            f"Cannot cut {name.name} from it ({error.strerror}). Convert it to MP4."
        ) from error


def _picture(container: Any) -> Any:
    """The video stream, or None if there is none or it is only cover art."""
    cover = av.stream.Disposition.attached_pic
    return next((each for each in container.streams.video if not each.disposition & cover), None)


def _copy(source: Any, clip: Any, start: float, end: float) -> None:
    picture, zero = _picture(source), Fraction(source.start_time or 0, av.time_base)
    streams = [picture, *filter(None, [source.streams.best("audio")])]
    copies = {stream.index: clip.add_stream_from_template(stream) for stream in streams}
    source.seek(int((zero + Fraction(start)) / picture.time_base), stream=picture)
    origin = None
    for packet in source.demux(streams):
        if (stamp := packet.pts if packet.dts is None else packet.dts) is None:
            continue
        time = stamp * packet.time_base
        if origin is None and packet.stream is picture and packet.is_keyframe:
            origin = time
        if time > zero + end + _INTERLEAVED_SECONDS:
            break
        if origin is not None and origin <= time <= max(zero + end, origin):
            shift = round(origin / packet.time_base)
            packet.pts = (stamp if packet.pts is None else packet.pts) - shift
            packet.dts = None if packet.dts is None else packet.dts - shift
            packet.stream = copies[packet.stream.index]
            clip.mux(packet)
