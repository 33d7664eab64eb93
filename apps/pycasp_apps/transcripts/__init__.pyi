from .passages import Passage as Passage, search as search
from .transcriber import transcribe as transcribe
from .transcript import Transcript as Transcript
