#!/usr/bin/env bash
# Install the programs that some tests drive: a browser with its driver, an S3 server and an OPC UA server.
# Whatever is already there is left alone.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"

if ! command -v chromium >/dev/null || ! command -v chromedriver >/dev/null; then
    if ! command -v apt-get >/dev/null; then
        echo "The browser tests need chromium and chromedriver. Install them, then run this again." >&2
        exit 1
    fi
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends chromium chromium-driver
fi

if [ ! -x "$tools/seaweedfs/bin/weed" ] && ! command -v weed >/dev/null; then
    if ! command -v micromamba >/dev/null; then
        echo "The S3 tests need SeaweedFS. Install micromamba and run this again, or put weed on the PATH." >&2
        exit 1
    fi
    micromamba create -q -y -p "$tools/seaweedfs" --override-channels -c conda-forge seaweedfs
fi

export PATH="$tools/node/bin:$PATH"
if ! command -v node >/dev/null || ! command -v npm >/dev/null; then
    if ! command -v micromamba >/dev/null; then
        echo "The OPC UA tests need Node.js 20 or later. Install it or micromamba, then run this again." >&2
        exit 1
    fi
    micromamba create -q -y -p "$tools/node" --override-channels -c conda-forge 'nodejs=22'
fi

node_opcua=2.169.0
if ! grep -qs "\"version\": \"$node_opcua\"" "$tools/node-opcua/node_modules/node-opcua/package.json"; then
    npm install --prefix "$tools/node-opcua" --no-package-lock --ignore-scripts --no-audit --no-fund \
        --no-update-notifier --loglevel=error "node-opcua@$node_opcua"
fi
