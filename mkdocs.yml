site_name: collsafe
site_dir: build/site
strict: true
use_directory_urls: false
theme: { name: readthedocs, highlightjs: false }
hooks: [tools/site_files.py]
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
nav:
  - Start:
      - Overview: README.md
      - docs/quickstart.md
      - docs/hangs.md
      - CHANGELOG.md
  - Train:
      - docs/blocks.md
      - docs/training.md
      - docs/retries.md
      - docs/verdicts.md
      - docs/recipes.md
      - docs/rescue.md
      - docs/journal.md
  - Clusters:
      - docs/selftest.md
      - docs/devices.md
      - docs/backends.md
      - docs/mpi.md
      - docs/security.md
  - Test:
      - docs/testing.md
      - docs/faults.md
  - Look up:
      - docs/api.md
      - docs/performance.md
  - Inside:
      - docs/protocol.md
      - docs/architecture.md
      - docs/frameworks.md
      - docs/contributing.md
