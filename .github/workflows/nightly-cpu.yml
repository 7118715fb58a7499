name: Nightly (CPU)
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
  actions: read
concurrency: nightly-cpu
jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: ./.github/actions/restore-history
        with:
          artifact: history-cpu
      - run: make nightly
        env:
          ENGINE: ${{ vars.PARITY_CPU_ENGINE }}
      - if: ${{ !cancelled() }}
        uses: ./.github/actions/keep-results
        with:
          artifact: history-cpu
  slow-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-slow
        env:
          CI: "true"
  newest-vllm:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-internals VLLM=none RELEASE=newest
