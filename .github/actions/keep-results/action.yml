name: Keep the results
description: Writes the job summary, and uploads the run folders and the history.
inputs:
  artifact:
    description: The name of the history's artifact.
    required: true
runs:
  using: composite
  steps:
    - shell: bash
      run: if [ -f reports/nightly/summary.md ]; then cat reports/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"; fi
    - uses: actions/upload-artifact@v4
      with:
        name: reports
        path: |
          reports
          !reports/history
    # Only after a finished night, so that a failed restore never replaces the history with an empty one.
    - if: hashFiles('reports/history/*.parquet') != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: reports/history
        retention-days: 90
