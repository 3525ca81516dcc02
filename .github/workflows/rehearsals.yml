name: Longer rehearsals

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: longer-rehearsals

jobs:
  rehearse:
    name: Rehearse FlashAttention, the newest vLLM and a 4-bit twin
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0 # Tests run the released rocmbuild from the history.
      - run: ci/prepare-runner 35
      - run: ci/rehearse-more
