#!/bin/sh
# Prints which set of pins this machine takes. nvidia-smi prints its errors where its answers go, so its status counts.

if [ -n "${CUDA_VISIBLE_DEVICES-all}" ] && [ "${CUDA_VISIBLE_DEVICES-all}" != -1 ] &&
    listing=$(nvidia-smi -L 2>/dev/null) && echo "$listing" | grep -q 'GPU[ -]'; then
    echo gpu
else
    echo cpu
fi
