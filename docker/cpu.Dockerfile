# From the project's root: docker build -f docker/cpu.Dockerfile -t halimede:cpu .
FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends libcap2-bin \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch for x86-64 would bring several gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY build/constraints.txt /tmp/
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" --constraint /tmp/constraints.txt torch

COPY . /opt/halimede
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt '/opt/halimede[server]' \
    && halimede setup \
    && /opt/halimede/docker/prepare.sh

USER 10001
WORKDIR /home/halimede
# The gateway listens on every address of the container. Triton's ports, which ask for no key, stay on its loopback.
ENV HALIMEDE_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=20s --start-period=15m --retries=4 CMD ["python3", "/opt/healthcheck.py"]
ENTRYPOINT ["/opt/entrypoint.sh"]
CMD ["/model"]
