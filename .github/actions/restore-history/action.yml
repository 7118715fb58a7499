name: Restore the history
description: Fetches the history that the last finished run of a workflow left, whether that run passed or not.
inputs:
  artifact:
    description: The name of the history's artifact.
    required: true
runs:
  using: composite
  steps:
    - shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        ARTIFACT: ${{ inputs.artifact }}
        BRANCH: ${{ github.event.repository.default_branch || github.ref_name }}
      # Only this repository's own default branch counts: a pull request could upload an artifact of the same name.
      run: |
        run=$(gh api "repos/$GITHUB_REPOSITORY/actions/artifacts?name=$ARTIFACT&per_page=100" --jq '
          [.artifacts[] | select(.expired | not) | .workflow_run
           | select(.head_repository_id == .repository_id and .head_branch == env.BRANCH)][0].id // empty')
        if [ -n "$run" ]; then
          gh run download "$run" --name "$ARTIFACT" --dir reports/history
        else
          echo "There is no history yet."
        fi
