#!/usr/bin/env bash
# Tests the client on the oldest Python and libraries that pyproject.toml allows, against the server
# in .venv, and the server on its own oldest. Then tests both on the Dockerfile's Python, which gets
# newer libraries than .venv may.
set -euo pipefail
cd "$(dirname "$0")/.."
uv=.venv/bin/uv
export UV_COMPILE_BYTECODE=1

test_in() {
    local environment=$1
    shift
    "$environment/bin/python" --version
    $uv pip freeze --quiet --python "$environment" | grep -E '^(av|grpcio|protobuf|numpy)=='
    "$environment/bin/pytest" -q -n 3 --dist loadfile -m "not slow or every_version" "$@"
}

$uv venv --quiet --clear --python 3.10 .envs/oldest
BATCHWIRE_CLIENT_ONLY=1 $uv pip install --quiet --python .envs/oldest --resolution lowest-direct --editable .
$uv pip install --quiet --python .envs/oldest --group client-tests
BATCHWIRE_TEST_SERVER_PYTHON="$PWD/.venv/bin/python" test_in .envs/oldest tests/client

$uv venv --quiet --clear --python 3.11 .envs/oldest-server
$uv pip install --quiet --python .envs/oldest-server --resolution lowest-direct \
    --editable ".[server,aws,heic,hub,parquet,text,tiff]"
$uv pip install --quiet --python .envs/oldest-server --group client-tests lmdb plyvel
test_in .envs/oldest-server tests/server/storage/hub/test_hub_storage.py \
    tests/server/formats/test_{conformance,documents}.py \
    tests/server/formats/shards/test_{containers,container_files}.py \
    tests/server/sources/test_native_pixels.py

$uv venv --quiet --clear --python "${NEWEST_PYTHON:-3.13}" .envs/newest
$uv pip install --quiet --python .envs/newest --editable ".[server]" --group dev
test_in .envs/newest tests/client tests/server/formats/test_conformance.py \
    tests/server/formats/speech/test_speech_layouts.py tests/server/decoders/test_video_frames.py
