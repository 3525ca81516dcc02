name: Checks

on:
  push:
    branches: ["**"]
  pull_request:

permissions: {}

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: ${{ matrix.part }}
    strategy:
      fail-fast: false
      matrix:
        include: # Each part of .ci/run, and the free disk space that the part needs.
          - { part: lint, gib: 2 }
          - { part: tests, gib: 20 }
          - { part: long-tests, gib: 20 }
          - { part: emulator, gib: 20 }
          - { part: sdk, gib: 35 }
          - { part: build, gib: 35 }
    env:
      PART: ${{ matrix.part }}
      GIB: ${{ matrix.gib }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0 # Tests run the released rocmbuild from the history.
      - run: ci/prepare-runner "$GIB"
      - run: bash .ci/run "$PART"
