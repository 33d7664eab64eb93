# The public names. `__init__.py` reads this file, and imports each when it is first used.
from .audio import (
    Progress as Progress,
    as_seekable as as_seekable,
    mix_down as mix_down,
    resample as resample,
    resample_stream as resample_stream,
    sound_tracks as sound_tracks,
    stated_seconds as stated_seconds,
    stream_audio as stream_audio,
    stream_blocks as stream_blocks,
)
from .containers import NoSoundError as NoSoundError, open_container as open_container
from .files import (
    File as File,
    FileStamp as FileStamp,
    atomic_write as atomic_write,
    content_digest as content_digest,
    display_name as display_name,
    file_digest as file_digest,
    file_sha256 as file_sha256,
    file_stamp as file_stamp,
    file_stamps as file_stamps,
    hdfs_files as hdfs_files,
    is_hdfs as is_hdfs,
    is_path_or_file as is_path_or_file,
)
from .live import stream_live as stream_live
from .rewriting import TurnFile as TurnFile
from .rttm import (
    Diarization as Diarization,
    TurnsByRecording as TurnsByRecording,
    parse_times as parse_times,
    rttm_id as rttm_id,
    rttm_ids as rttm_ids,
)
from .text import (
    PathListRow as PathListRow,
    decode_text as decode_text,
    format_csv as format_csv,
    format_json as format_json,
    has_columns as has_columns,
    parse_table as parse_table,
    printable as printable,
    quoted_excerpt as quoted_excerpt,
    read_path_list as read_path_list,
    read_text as read_text,
    resolve_listed_path as resolve_listed_path,
)
from .timing import MediaClock as MediaClock, watch_media_clock as watch_media_clock
from .turns import (
    SINGLE_RECORDING_FORMATS as SINGLE_RECORDING_FORMATS,
    TURN_SUFFIXES as TURN_SUFFIXES,
    checked_turn as checked_turn,
    format_turns as format_turns,
    looks_like_turns as looks_like_turns,
    looks_like_turns_with_words as looks_like_turns_with_words,
    parse_turns as parse_turns,
    read_recording_paths as read_recording_paths,
    read_regions as read_regions,
    turn_format_for_path as turn_format_for_path,
    turns_as_dicts as turns_as_dicts,
)
