name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm
      # The labs make namespaces and mount file systems.
      options: --privileged --init --shm-size=2g
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The upgrade test runs the released code.
      - run: git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: make labs
      - run: make lint
      - run: make test
      - run: make test-versions
