name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { env: tests, python: "3.11", apt: spin }
          - { env: oldest, python: "3.10" }
          - { env: newest, python: "3.13" }
          - { env: openmpi, python: "3.11", apt: openmpi-bin }
          - { env: hosts, python: "3.11", apt: iproute2 nftables, prefix: sudo -E }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.apt
        run: sudo apt-get update && sudo apt-get install -y ${{ matrix.apt }}
      - run: python -m venv .venv && .venv/bin/pip install tox
      - run: ${{ matrix.prefix }} .venv/bin/tox -e ${{ matrix.env }}
