# `make docs` gathers the pages in build/manual, since they link to each other across folders.
site_name: PyCASP
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - docs/tutorial.md
  - Who spoke when: [docs/command.md, docs/diarization.md, docs/linking.md, docs/live.md, docs/pyannote.md]
  - Who said what: docs/transcribe.md
  - Using the turns: [docs/review.md, docs/transcripts.md, docs/turns.md]
  - Other applications: [docs/verification.md, docs/music.md, docs/events.md, docs/denoise.md]
  - Components:
      - docs/audio.md
      - docs/gmm.md
      - docs/svm.md
      - docs/kmeans.md
      - docs/hmm.md
      - docs/network.md
      - docs/sklearn.md
  - Your own code: [docs/custom.md, docs/specializers.md]
  - Speed and scale: [docs/tuning.md, docs/deferred.md, docs/gpu.md, docs/clusters.md]
  - Setting up: [docs/configuration.md, docs/models.md, CHANGELOG.md]
  - Reference: [docs/api.md, docs/benchmarks.md, docs/glossary.md, docs/thesis.md, NOTICE.md]
  - Working on PyCASP: [CONTRIBUTING.md, docs/architecture.md, training/README.md]
