# From the project's root: docker build -f docker/router.Dockerfile -t halimede:router .
FROM python:3.12-slim
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 10001
ENTRYPOINT ["vllm-router"]
