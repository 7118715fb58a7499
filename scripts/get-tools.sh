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

if ! command -v llama-server >/dev/null || ! command -v actionlint >/dev/null || ! command -v ollama >/dev/null; then
    conda=$(command -v micromamba || command -v mamba || command -v conda)
    if [ -n "$conda" ]; then
        echo "Installing llama.cpp, Ollama and actionlint from conda-forge into .tools"
        "$conda" create --yes --quiet --prefix "$PWD/.tools" --override-channels --channel conda-forge \
            llama.cpp 'ollama=*=cpu*' actionlint >/dev/null
    else
        echo "No micromamba: put llama-server, ollama and actionlint on PATH, to run the tests that use them."
    fi
fi
exit 0
