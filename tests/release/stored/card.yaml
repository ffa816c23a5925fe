version: 1
label: 曦云C500
api: completion
max_tokens: 1024
max_model_len: 4096
sut:
  device: metax
  command: >-
    /model --port 8000 --served-model-name llm
    --gpu-memory-utilization 0.9 --enforce-eager --trust-remote-code
ref:
  device: nvidia
  command: >-
    /model --port 8000 --served-model-name llm
    --dtype float16 --gpu-memory-utilization 0.95 --enforce-eager --trust-remote-code
