# manylinux_2_28 with a CUDA toolkit, for aarch64 and x86_64. From the repository's root:
#
#   docker build --file docker/Dockerfile --build-arg CUDA=13.0 --platform linux/arm64 --tag manylinux-cuda .
ARG BASE=quay.io/pypa/manylinux_2_28:latest

FROM ${BASE} AS toolkit
COPY pyproject.toml README.md LICENSE /source/
COPY tms_wheelkit /source/tms_wheelkit
RUN /opt/python/cp311-cp311/bin/python -m venv /venv \
    && /venv/bin/python -m pip install --quiet --no-cache-dir /source
COPY docker/fetch_cuda.py /
ARG CUDA=13.0
# "all", "none", or the pip names of the libraries to add to the compiler and runtime.
ARG LIBRARIES=all
RUN /venv/bin/python /fetch_cuda.py /opt/cuda "${CUDA}" "${LIBRARIES}"

FROM ${BASE}
COPY --from=toolkit /opt/cuda /opt/cuda
RUN bash /opt/cuda/install_cuda.sh && /usr/local/cuda/bin/nvcc --version
ENV CUDA_HOME=/usr/local/cuda \
    PATH=/usr/local/cuda/bin:${PATH}
