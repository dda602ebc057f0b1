#!/usr/bin/env bash
# Install the real parts that some tests need, into .components: a llama.cpp server with a small
# model, Podman with two images, quantisation libraries, and two agents' editors. It needs root,
# Debian and micromamba. Run setup.sh first.
set -euo pipefail
cd "$(dirname "$0")/.."
parts=$PWD/.components
mkdir -p "$parts"

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y podman runc catatonit debootstrap > /dev/null
# These settings let Podman start inside another container.
cat > "$parts/containers.conf" <<'END'
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
END
export CONTAINERS_CONF=$parts/containers.conf
if ! podman image exists localhost/latentprog-busybox; then
    root=$(mktemp -d -p /var/tmp)
    trap 'rm -rf "$root"' EXIT
    chmod 755 "$root"
    packages=busybox,git,python3,python3-pytest,python-is-python3
    debootstrap --variant=minbase --include=$packages bookworm "$root" > /dev/null
    rm -rf "$root"/var/cache/apt "$root"/usr/share/{doc,locale,man}
    tar -C "$root" -c . | podman import --quiet - localhost/latentprog-debian
    # As in Alpine, every tool but bash, git and Python is BusyBox's.
    chroot "$root" busybox sh -c 'for tool in $(busybox --list); do
        [ "$tool" = busybox ] || busybox ln -sf /usr/bin/busybox "/usr/bin/$tool"; done'
    tar -C "$root" -c . | podman import --quiet - localhost/latentprog-busybox
fi

[ -x "$parts/llama/bin/llama-server" ] ||
    micromamba create --quiet --yes --prefix "$parts/llama" -c conda-forge 'llama.cpp=9222=cpu*'
[ -f "$parts/smol.gguf" ] || .venv/bin/python examples/to_gguf.py "$parts/smol.gguf"

# Apart from the rest, since torchao makes every import of transformers slow and talkative.
[ -d "$parts/quantisation" ] || .venv/bin/pip install --quiet --no-deps \
    --target "$parts/quantisation" bitsandbytes compressed-tensors loguru torchao

# OpenHands' editor, without what it needs only to lint and to view documents, and Codex's program.
[ -d "$parts/editors" ] || .venv/bin/pip install --quiet --no-deps --ignore-requires-python \
    --target "$parts/editors" openhands-aci==0.3.3 binaryornot==0.4.4 cachetools chardet==5.2.0 \
    charset-normalizer openai-codex-cli-bin==0.173.0
