#!/bin/sh
# install.sh CUDA FOLDER: makes the environment that the image runs, from the checkout in the working directory.
set -eu
cuda=$1
folder=$2

# pip only warns of an extra that does not exist.
case $cuda in
12 | 13) ;;
*) echo "the build argument CUDA must be 12 or 13, not '$cuda'" >&2 && exit 1 ;;
esac

if [ -s /run/secrets/certificates ]; then
    export PIP_CERT=/run/secrets/certificates
fi
python3 -m venv "$folder"
"$folder/bin/pip" install --no-cache-dir --disable-pip-version-check ".[cuda$cuda,serve]"
install -m 644 docker/health_check.py "$folder"

# We load NVRTC, cuBLASLt and cuDNN's backend API. This names what goes and not what stays, since a new cuDNN may open a
# new library of engines. `make image-check` fails if one that stays is never loaded.
#   cublas, nvblas            the classic BLAS interface
#   cudnn_adv, _cnn, _ops     cuDNN's legacy API
#   cudnn_ext                 its causal convolutions
#   nvrtc*.alt                a second build of NVRTC
#   *.a                       for linkers
find "$folder"/lib/python*/site-packages/nvidia -type f \( \
    -name 'libcublas.so*' -o -name 'libnvblas.so*' \
    -o -name 'libcudnn_adv.so*' -o -name 'libcudnn_cnn.so*' -o -name 'libcudnn_ops.so*' -o -name 'libcudnn_ext.so*' \
    -o -name 'libnvrtc*.alt.so*' -o -name '*.a' \) -delete
