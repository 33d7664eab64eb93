# The public names. `__init__.py` reads this file, and imports each when it is first used.
from .audio import (
    rereadable as rereadable,
    resample as resample,
    resample_stream as resample_stream,
    sound_tracks as sound_tracks,
    stream_audio as stream_audio,
    stream_blocks as stream_blocks,
    stream_live as stream_live,
)
from .channels import mix_down as mix_down
from .containers import NoSoundError as NoSoundError, open_container as open_container
from .files import (
    File as File,
    Stamp as Stamp,
    content_digest as content_digest,
    file_digest as file_digest,
    file_sha256 as file_sha256,
    is_file as is_file,
    name_of as name_of,
    read_whole as read_whole,
    replacing as replacing,
    stamp as stamp,
    stamps as stamps,
)
from .hdfs import hdfs_files as hdfs_files, is_hdfs as is_hdfs
from .rewriting import Layout as Layout, NoPlaceError as NoPlaceError
from .rttm import (
    Recordings as Recordings,
    one_word as one_word,
    seconds_in as seconds_in,
    speaker_ids as speaker_ids,
)
from .text import (
    Listed as Listed,
    csv_table as csv_table,
    decode_text as decode_text,
    excerpt as excerpt,
    has_header as has_header,
    json_array as json_array,
    json_line as json_line,
    locate as locate,
    named_columns as named_columns,
    printable as printable,
    read_list as read_list,
    read_text as read_text,
)
from .timing import Clock as Clock, watched_clock as watched_clock
from .turns import (
    FOR_ONE_RECORDING as FOR_ONE_RECORDING,
    TURN_ENDINGS as TURN_ENDINGS,
    checked_turn as checked_turn,
    format_named_by as format_named_by,
    format_of as format_of,
    format_turns as format_turns,
    holds_turns as holds_turns,
    holds_words as holds_words,
    json_rows as json_rows,
    media_in as media_in,
    parse_turns as parse_turns,
    read_regions as read_regions,
)
