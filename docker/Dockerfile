# From the repository root:
#
#   docker build -f docker/Dockerfile -t onnx-gpu .
#   docker run --rm --gpus all -v "$PWD:/models:ro" onnx-gpu run model.onnx
#
# NVRTC, cuBLAS and cuDNN come as wheels and the driver comes from the host, so no CUDA base image is needed.

FROM python:3.12-slim AS build
# 12 or 13. CUDA 12 also works with a driver for 13.
ARG CUDA=12
WORKDIR /source
COPY pyproject.toml README.md ./
COPY onnx_gpu onnx_gpu
COPY providers providers
COPY kernels_cuda kernels_cuda
RUN python -m venv /opt/onnx-gpu && /opt/onnx-gpu/bin/pip install --no-cache-dir ".[cuda${CUDA}]"

FROM python:3.12-slim
COPY --from=build /opt/onnx-gpu /opt/onnx-gpu
# Open to all, for containers that are run with --user.
RUN useradd --create-home --uid 1000 onnx && install -d -m 1777 /cache
ENV PATH=/opt/onnx-gpu/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    ONNX_GPU_CACHE_DIR=/cache
USER onnx
WORKDIR /models
ENTRYPOINT ["onnx-gpu"]
CMD ["--help"]
