name: Matrix

on:
  schedule:
    - cron: "23 3 * * 1,4" # Twice a week, since GitHub drops a cache after seven idle days.
  workflow_call:
  workflow_dispatch:
    inputs:
      rocm:
        description: One ROCm release, such as 7.13. Empty for all.
        type: string
      arch:
        description: GPU targets, such as gfx1151. Empty for the catalogue's.
        type: string
      vllm:
        description: Anything that --vllm takes. Empty for the default and the newest release.
        type: string

permissions: {}

concurrency:
  group: matrix-${{ github.ref }}-${{ inputs.rocm }}-${{ inputs.arch }}-${{ inputs.vllm }}

defaults:
  run:
    shell: bash

jobs:
  list:
    name: List the jobs
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      cells: ${{ steps.list.outputs.cells }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: list
        run: ci/list-cells >>"$GITHUB_OUTPUT"
        env:
          ROCMBUILD_ROCM: ${{ inputs.rocm }}
          ROCMBUILD_ARCH: ${{ inputs.arch }}
          ROCMBUILD_VLLM: ${{ inputs.vllm }}
          SYSTEM_ROCM_RUNNER: ${{ vars.SYSTEM_ROCM_RUNNER }}

  build:
    name: ${{ matrix.name }}
    needs: list
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.cells) }}
    runs-on: ${{ matrix.compiler == 'system' && vars.SYSTEM_ROCM_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 240
    permissions:
      contents: read
    env:
      CELL: ${{ matrix.name }}
      IMAGE: ${{ matrix.image }}
      ROCMBUILD_VLLM: ${{ inputs.vllm }}
      ROCMBUILD_WITHOUT: ${{ vars.WITHOUT }}
      CCACHE_DIR: ${{ github.workspace }}/dist/ccache
      CCACHE_MAXSIZE: 1G
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0 # The tags give rocmbuild its version, which the SBOM records.
      - run: ci/prepare-runner "$GIB"
        env:
          GIB: ${{ matrix.image && 60 || 35 }}
      # A release takes no object from an earlier run, so that its provenance covers all of it.
      - id: cache
        if: github.ref_type != 'tag'
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: dist/ccache
          key: ccache-${{ matrix.name }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ccache-${{ matrix.name }}-
      - if: matrix.image == ''
        run: ci/build-cell "$CELL"
      - if: matrix.image != ''
        run: ci/in-image "$IMAGE" ci/build-cell "$CELL"
      - if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: dist/ccache
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheelhouse-${{ matrix.name }}
          path: dist/cells/*/wheelhouse
          if-no-files-found: error
          compression-level: 0
          retention-days: 14
          overwrite: true
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: result-${{ matrix.name }}
          path: |
            dist/cells/*/result.json
            dist/cells/*/failure.log
          overwrite: true

  summary:
    name: Summary
    needs: [list, build]
    if: ${{ !cancelled() && needs.list.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: result-*
          path: dist/cells
          merge-multiple: true
      - run: ci/results.py table dist/cells >>"$GITHUB_STEP_SUMMARY"
        env:
          PLANNED_CELLS: ${{ needs.list.outputs.cells }}

  gpu:
    name: Run the kernels on a GPU
    needs: [list, build]
    if: >-
      !cancelled() && vars.GPU_RUNNER != ''
      && contains(fromJSON(needs.list.outputs.cells || '[]').*.arch, vars.GPU_ARCH || 'gfx1151')
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheelhouse-*-${{ vars.GPU_ARCH || 'gfx1151' }}
          path: dist/cells
          merge-multiple: true
      - run: ci/prove-gpu >>"$GITHUB_STEP_SUMMARY"
