#!/usr/bin/env bash
# Install what the tests need: missing programs from Debian's packages, and the rest into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
for entry in bwrap:bubblewrap chromium:chromium g++:g++ git:git node:nodejs rustc:rustc; do
    command -v "${entry%:*}" > /dev/null || missing+=("${entry#*:}")
done
if ((${#missing[@]})); then
    if ! command -v apt-get > /dev/null; then
        echo "Install these with your package manager, then run this again: ${missing[*]}" >&2
        exit 1
    fi
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq -y "${missing[@]}"
fi

python3 -m venv .venv
.venv/bin/pip install --quiet torch==2.13.0 --editable ".[dev]"
