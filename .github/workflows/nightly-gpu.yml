name: Nightly (GPU)
on:
  schedule:
    - cron: "43 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
  actions: read
concurrency: nightly-gpu
env:
  # The interpreter on the runner that has the engine to test. No other engine is installed.
  ENGINE_PYTHON: ${{ vars.PARITY_ENGINE_PYTHON }}
  VLLM: none
  HF_TOKEN: ${{ secrets.HF_TOKEN }}
jobs:
  nightly:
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
      - run: make nightly MATRIX=suites/gpu.toml ARGS="--no-install --require all"
      - if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: >-
          .venv/bin/pytest suites/llama2 --engine-python "$ENGINE_PYTHON" --no-install --require all
          --parity-no-stand-in --parity-out reports/llama2 --junitxml reports/llama2.xml
      # The summary lists the cases that this runner has too few GPUs for.
      - if: ${{ !cancelled() && hashFiles('reports/llama2/report.json') != '' }}
        run: |
          .venv/bin/parity report reports/llama2 --out reports/llama2/report.html --summary reports/llama2/summary.md
          cat reports/llama2/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: .venv/bin/parity cache prune --idle-days 7
      - if: ${{ !cancelled() }}
        uses: ./.github/actions/keep-results
        with:
          artifact: history-gpu
