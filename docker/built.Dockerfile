# An image with one model, whose plans and kernels are made now, so that its containers compile nothing. No GPU is needed.
# From a folder that holds model.onnx, once the image `onnx-gpu` is built:
#
#   docker build -f path/to/docker/built.Dockerfile --build-arg SHAPES="input_ids=1..32x1..256" -t my-model .
#   docker run --rm --gpus all -p 127.0.0.1:8000:8000 my-model

ARG IMAGE=onnx-gpu
FROM ${IMAGE}
# The ranges of `onnx-gpu build --shape`, with spaces between inputs.
ARG SHAPES=
ARG ARCHITECTURE=h100
# Not /cache, since a volume that is mounted there would hide the result.
ENV ONNX_GPU_CACHE_DIR=/home/onnx/cache
COPY --chown=1000:1000 . /home/onnx/model
WORKDIR /home/onnx/model
# As the image's user, since a cache serves only the user who filled it.
RUN onnx-gpu build model.onnx --architecture "${ARCHITECTURE}" $(for each in ${SHAPES}; do echo "--shape=${each}"; done)
CMD ["serve", "model.onnx"]
