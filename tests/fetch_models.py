"""Print where the pretrained models are, after downloading any that the settings do not find."""

import sys

from pycasp_apps.common import pretrained
from pycasp_apps.transcripts import models

for model in pretrained.MODELS:
    print(pretrained.locate(model) or pretrained.download(model, None))
if "whisper" in sys.argv:
    print(models.download("openai/whisper-tiny", None))
