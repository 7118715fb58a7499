name: Release report
on:
  release:
    types: [published]
permissions:
  contents: write
  actions: read
env:
  # The interpreter on the runner that has the engine being released. No other engine is installed.
  ENGINE_PYTHON: ${{ vars.PARITY_ENGINE_PYTHON }}
  VLLM: none
  HF_TOKEN: ${{ secrets.HF_TOKEN }}
jobs:
  report:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v5
      - run: test -x "${ENGINE_PYTHON:?Set the repository variable PARITY_ENGINE_PYTHON}"
      - uses: ./.github/actions/restore-history
        with:
          artifact: history-gpu
      - id: setup
        run: make setup
      - run: make nightly MATRIX=suites/gpu.toml ARGS=--release
      - if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: >-
          .venv/bin/pytest suites/llama2 --engine-python "$ENGINE_PYTHON" --no-install --require all
          --parity-no-stand-in --parity-out reports/llama2
      # A failing report is attached too. It needs both runs, so that a part never stands for the whole.
      - if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        env:
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.event.release.tag_name }}
        run: |
          .venv/bin/parity report reports/nightly reports/llama2 --out parity-report.html --summary summary.md
          cat summary.md >> "$GITHUB_STEP_SUMMARY"
          gh release upload "$TAG" parity-report.html --clobber
