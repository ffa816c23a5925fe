# From the project's root: docker build -f docker/gpu.Dockerfile -t halimede:gpu .
ARG BASE=nvcr.io/nvidia/tritonserver:26.09-py3
FROM $BASE

# The Triton language compiles a small C launcher for its kernels at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libcap2-bin libibverbs1 libnuma1 python3-dev \
    && rm -rf /var/lib/apt/lists/*

# For video, av. For split prefill, aiohttp and the build of Mooncake for the base's CUDA.
ARG MORE_PACKAGES=""
RUN [ -z "$MORE_PACKAGES" ] || pip install --break-system-packages --no-cache-dir $MORE_PACKAGES

# The Python backend uses the system's Python, so the packages go there. torch is the version that the tests ran on.
COPY . /opt/halimede
RUN pip install --break-system-packages --no-cache-dir --constraint /opt/halimede/build/constraints.txt torch \
    && PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 /opt/halimede/build/build.sh -p /opt/tritonserver \
    && /opt/halimede/docker/prepare.sh

USER 10001
WORKDIR /home/halimede
# The gateway listens on every address of the container. Triton's ports, which ask for no key, stay on its loopback.
ENV HALIMEDE_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=20s --start-period=15m --retries=4 CMD ["python3", "/opt/healthcheck.py"]
ENTRYPOINT ["/opt/entrypoint.sh"]
CMD ["/model"]
