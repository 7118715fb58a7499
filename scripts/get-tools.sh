#!/bin/sh
# Gets the programs that some tests need, where that takes no password. Tests skip without them, except in CI.

if ! command -v chromium >/dev/null && ! command -v chromium-browser >/dev/null && ! command -v google-chrome >/dev/null; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        echo "Installing Chromium with apt-get"
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null
    else
        timeout 300 .venv/bin/playwright install chromium ||
            echo "No browser: install Chromium and put it on PATH, to run the tests of the page."
    fi
fi

conda=$(command -v micromamba || command -v mamba || command -v conda)

from_conda_forge() {
    folder=$1
    shift
    if [ -n "$conda" ]; then
        echo "Installing $* from conda-forge into $folder"
        "$conda" create --yes --quiet --prefix "$PWD/$folder" --override-channels --channel conda-forge "$@" >/dev/null
    else
        echo "No micromamba: put the programs of $* on PATH, to run the tests that use them."
    fi
}

if ! command -v llama-server >/dev/null || ! command -v actionlint >/dev/null; then
    from_conda_forge .tools llama.cpp actionlint
fi
# Apart from llama.cpp, whose ggml library it would load in place of its own, and crash.
if ! command -v ollama >/dev/null; then
    from_conda_forge .tools/ollama 'ollama=*=cpu*'
fi
exit 0
