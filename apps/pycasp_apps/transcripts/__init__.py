"""Who said what: transcribing, adding speakers to any Whisper transcript, and searching."""

import lazy_loader

# Labelling a transcript should not wait for the imports of recognition.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
