# A reusable workflow: one job for each build in the project's settings, then one that verifies all the
# wheels as a release and gathers them into one artifact.
name: Build wheels

on:
  workflow_call:
    inputs:
      source:
        description: The project's folder in the repository
        type: string
        default: .
      config:
        description: A settings file to read in place of pyproject.toml
        type: string
      arch:
        description: Overrides the setting
        type: string
      cuda:
        description: Overrides the setting
        type: string
      python:
        description: Overrides the setting
        type: string
      native-arm:
        description: Build aarch64 on ARM runners, not by cross-compiling
        type: boolean
      artifact:
        description: The name of the artifact that gathers the wheels
        type: string
        default: wheels
      tool-repository:
        description: OWNER/NAME of tms-wheelkit's repository, if this file is a copy that lives elsewhere
        type: string
      tool-ref:
        description: The tag or commit to take from it
        type: string

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.matrix.outputs.matrix }}
      repository: ${{ steps.tool.outputs.repository }}
      commit: ${{ steps.checkout.outputs.commit }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - id: tool
        name: Find tms-wheelkit's repository
        env:
          # job.workflow_repository and job.workflow_sha say where this file is; actionlint knows neither.
          REPOSITORY: ${{ inputs.tool-repository || fromJSON(toJSON(job)).workflow_repository }}
          REF: ${{ inputs.tool-ref || (!inputs.tool-repository && fromJSON(toJSON(job)).workflow_sha) || '' }}
        run: printf 'repository=%s\nref=%s\n' "$REPOSITORY" "$REF" >> "$GITHUB_OUTPUT"
      - id: checkout
        uses: actions/checkout@v7
        with:
          repository: ${{ steps.tool.outputs.repository }}
          ref: ${{ steps.tool.outputs.ref }}
          path: .tms-wheelkit
          persist-credentials: false
      - name: Check that it is the right one
        run: |
          if [ ! -d .tms-wheelkit/tms_wheelkit ]; then
            echo "::error::tms-wheelkit was not found; set the input tool-repository to its OWNER/NAME"
            exit 1
          fi
      - id: matrix
        uses: ./.tms-wheelkit
        with:
          command: matrix
          source: ${{ inputs.source }}
          config: ${{ inputs.config }}
          arch: ${{ inputs.arch }}
          cuda: ${{ inputs.cuda }}
          python: ${{ inputs.python }}
          args: ${{ inputs.native-arm && '--native-arm' || '' }}

  build:
    name: ${{ matrix.name }}
    needs: plan
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v7
        with:
          submodules: recursive
          fetch-depth: 0 # versions often come from tags
          persist-credentials: false
      - uses: actions/checkout@v7
        with:
          repository: ${{ needs.plan.outputs.repository }}
          ref: ${{ needs.plan.outputs.commit }}
          path: .tms-wheelkit
          persist-credentials: false
      - if: matrix.qemu
        uses: docker/setup-qemu-action@v4
      - uses: ./.tms-wheelkit
        with:
          source: ${{ inputs.source }}
          config: ${{ inputs.config }}
          arch: ${{ matrix.arch }}
          cuda: ${{ matrix.cuda }}
          python: ${{ matrix.python }}
          output-dir: ${{ runner.temp }}/built/${{ matrix.name }}/${{ matrix.folder }}
      - uses: actions/upload-artifact@v7
        with:
          name: part-of-${{ inputs.artifact }}--${{ matrix.name }}
          path: ${{ runner.temp }}/built
          compression-level: 0
          if-no-files-found: error
          overwrite: true

  release:
    needs: [plan, build]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/checkout@v7
        with:
          repository: ${{ needs.plan.outputs.repository }}
          ref: ${{ needs.plan.outputs.commit }}
          path: .tms-wheelkit
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: part-of-${{ inputs.artifact }}--*
          path: ${{ runner.temp }}/built
          merge-multiple: true
      - name: Gather the wheels
        # Each Python's job makes its own copy of an abi3 wheel. The oldest Python's is copied last, and stays.
        run: |
          mkdir "$RUNNER_TEMP/release"
          printf '%s\n' "$RUNNER_TEMP"/built/* | LC_ALL=C sort -r | while read -r build; do
            cp -R "$build/." "$RUNNER_TEMP/release"
          done
      - uses: ./.tms-wheelkit
        with:
          command: verify
          wheels: ${{ runner.temp }}/release
          source: ${{ inputs.source }}
          config: ${{ inputs.config }}
          arch: ${{ inputs.arch }}
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ inputs.artifact }}
          path: ${{ runner.temp }}/release
          compression-level: 0
          if-no-files-found: error
          overwrite: true
