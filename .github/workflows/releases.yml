name: New vLLM releases

on:
  schedule:
    - cron: "41 5 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: vllm-releases

jobs:
  propose:
    name: Propose the catalogue's new rows
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write # To push the branch.
      pull-requests: write # To open the pull request.
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: ci/propose-releases
        env:
          GH_TOKEN: ${{ github.token }}
