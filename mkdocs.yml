site_name: collsafe
site_dir: build/site
strict: true
use_directory_urls: false
theme: { name: readthedocs, highlightjs: false }
hooks: [tools/site_files.py]
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
nav:
  - Overview: README.md
  - Tutorial:
      - docs/quickstart.md
      - docs/own-loop.md
  - How-to:
      - docs/run.md
      - docs/skipping.md
      - docs/retries.md
      - docs/rescue.md
      - docs/uneven.md
      - docs/recipes.md
      - docs/hangs.md
      - docs/checks.md
      - docs/journal.md
      - docs/testing.md
      - docs/selftest.md
  - Reference:
      - docs/api.md
      - docs/settings.md
      - docs/commands.md
      - docs/blocks.md
      - docs/guard.md
      - docs/errors.md
      - docs/timeouts.md
      - docs/support.md
      - docs/rollback.md
      - docs/faults.md
      - docs/journal-format.md
      - docs/devices.md
      - docs/mpi.md
      - docs/security.md
      - docs/performance.md
      - docs/alternatives.md
      - docs/glossary.md
  - Internals:
      - docs/architecture.md
      - docs/protocol.md
      - docs/frameworks.md
      - docs/contributing.md
      - CHANGELOG.md
