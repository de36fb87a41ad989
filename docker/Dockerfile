# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t manymodal:cpu .
#   docker build -f docker/Dockerfile --target cuda --build-arg EXTRAS=vllm -t manymodal:cuda .
#   docker build -f docker/Dockerfile --target cuda --build-arg CUDA_VERSION=12.6 -t manymodal:cuda12 .

FROM python:3.11-slim-bookworm AS builder
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml constraints.txt README.md docker/install.sh ./
COPY src src

FROM builder AS build-cpu
ARG EXTRAS=""
RUN TORCH_INDEX=https://download.pytorch.org/whl/cpu sh install.sh /opt/manymodal "$EXTRAS"

# torch brings its own CUDA libraries, and the host's container toolkit brings the driver.
FROM builder AS build-cuda
ARG EXTRAS=""
# Empty takes PyPI's torch, whose CUDA 13 needs driver 580. 12.6 and 12.9 need 525. install.sh reads it.
ARG CUDA_VERSION=""
RUN sh install.sh /opt/manymodal "$EXTRAS"

FROM python:3.11-slim-bookworm AS runtime
# KubeRay's probes use wget. Anyone may write to /cache, so that a new volume serves any user id.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 wget && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 manymodal && install -d -o manymodal -m 1777 /cache
# A login shell, which KubeRay uses, resets PATH.
RUN ln -s /opt/manymodal/bin/manymodal /opt/manymodal/bin/ray /usr/local/bin/
ENV PATH=/opt/manymodal/bin:$PATH \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    MODELSCOPE_CACHE=/cache/modelscope \
    TORCHINDUCTOR_CACHE_DIR=/cache/torchinductor \
    MANYMODAL_EXIT_ON_STALL=1 \
    MANYMODAL_HOST=0.0.0.0 \
    MANYMODAL_PORT=8000
COPY docker/healthcheck.py /opt/healthcheck.py
VOLUME /cache
EXPOSE 8000
# The port opens once the start-up models have been downloaded and loaded.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["manymodal"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/manymodal /opt/manymodal
USER 1000

FROM runtime AS cuda
# Triton compiles a small launcher at run time, against the base image's Python headers.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# vLLM's compile cache follows XDG_CACHE_HOME. These would go to the home folder.
ENV TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda FLASHINFER_WORKSPACE_BASE=/cache/flashinfer
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility MANYMODAL_REQUIRE_GPU=1
COPY --from=build-cuda /opt/manymodal /opt/manymodal
USER 1000
