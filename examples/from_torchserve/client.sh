#!/bin/sh
# The same before and after. Each file has 512 samples of 16 bits, at 16 kHz.
#
#   sh examples/from_torchserve/client.sh http://localhost:8080 chunks/*
url=$1
shift
for chunk in "$@"; do
    curl -sS -H "ts_request_sequence_id: call-7" "$url/predictions/voice" -T "$chunk"
    echo
done
