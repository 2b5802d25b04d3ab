# From the repository's root:
#
#   docker build -f docker/Dockerfile -t megarl .
#   docker build -f docker/Dockerfile -t megarl:cpu --build-arg TARGET=cpu .
#
# The cuda target has never been built. docs/image.md says what its versions and flags rest on.

ARG TARGET=cuda
ARG CUDA_BASE=docker.io/lmsysorg/sglang:v1.0.1
ARG CPU_BASE=docker.io/library/debian:bookworm-slim


# Python, torch, SGLang and nvcc come with the base. The extensions compile first, so that no change to
# megarl or its dependencies compiles them again.
FROM ${CUDA_BASE} AS cuda
ENV MEGARL_STACK=requirements/python3.12.txt
COPY docker/pip_install.py docker/cuda.txt /opt/megarl/docker/
WORKDIR /opt/megarl
ARG MAX_JOBS=8

# From NVIDIA's repository: PyPI's `apex` is unrelated. A build sees no GPU, so it is told which to target.
ARG APEX_REF=26.09
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0;10.0+PTX"
RUN python3 docker/pip_install.py docker/cuda.txt ninja setuptools wheel \
 && APEX_CPP_EXT=1 APEX_CUDA_EXT=1 python3 docker/pip_install.py docker/cuda.txt --no-build-isolation \
    "git+https://github.com/NVIDIA/apex.git@${APEX_REF}"

# Transformer Engine prefers the system's cuDNN and torch loads its own, but a process can hold only one.
# So it gets torch's, and compiles against torch's NCCL too. Unforced, it looks for a prebuilt binding.
ARG TRANSFORMER_ENGINE_VERSION=2.21.0
ENV CUDNN_PATH=/opt/nvidia-wheels/cudnn
RUN ln -s "$(python3 -c 'import nvidia.cudnn as cudnn; print(cudnn.__path__[0])')/.." /opt/nvidia-wheels \
 && CPATH="${CUDNN_PATH}/include:/opt/nvidia-wheels/nccl/include${CPATH:+:$CPATH}" \
    NVTE_PYTORCH_FORCE_BUILD=TRUE python3 docker/pip_install.py docker/cuda.txt --no-build-isolation \
    "transformer-engine[core_cu13,pytorch]==${TRANSFORMER_ENGINE_VERSION}"

# flash-linear-attention's kernels, for Qwen3.5.
RUN python3 docker/pip_install.py docker/cuda.txt fla-core


FROM ${CPU_BASE} AS cpu
ENV MEGARL_STACK=requirements/python3.11.txt
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates libseccomp2 python3-venv \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
COPY docker/pip_install.py /opt/megarl/docker/
COPY requirements /opt/megarl/requirements
WORKDIR /opt/megarl

# PyPI's torch brings gigabytes of CUDA libraries. Left empty, this leaves the choice to pip's configuration.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 docker/pip_install.py "$MEGARL_STACK" ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch


FROM ${TARGET} AS megarl

# megarl without its code: a layer of megatron-core and the other dependencies that outlasts edits.
COPY requirements requirements
COPY pyproject.toml setup.py ./
RUN touch README.md \
 && python3 docker/pip_install.py "$MEGARL_STACK" '.[wandb]' \
 && rm -rf build megarl.egg-info

COPY . .
RUN python3 docker/pip_install.py "$MEGARL_STACK" --no-deps --force-reinstall . \
 && rm -rf build megarl megarl.egg-info

# Apptainer and Pyxis mount the user's home, whose ~/.local packages would hide the image's.
ENV PYTHONNOUSERSITE=1
# Else torchrun gives a step only 30 s to end and save after SIGTERM.
ENV TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1800
WORKDIR /workspace
# torchrun and each rank hold sockets to all ranks, and a container's soft limit may be 1,024 open files.
ENTRYPOINT ["/bin/bash", "-c", "ulimit -Sn hard && exec \"$@\"", "megarl"]
CMD ["bash"]
