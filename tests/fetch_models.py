"""Print where the pretrained models are, after downloading any that the settings do not find."""

from pycasp_apps.common import pretrained

for model in pretrained.MODELS:
    print(pretrained.locate(model) or pretrained.download(model, None))
