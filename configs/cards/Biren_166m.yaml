version: 1
label: 壁砺166M
lang: en
max_model_len: 4096
sut:
  device: biren
  command: >-
    /model --port 80 --served-model-name llm
    --enforce-eager --trust-remote-code
ref:
  device: nvidia
  command: >-
    /model --port 8000 --served-model-name llm
    --dtype float16 --gpu-memory-utilization 0.95 --enforce-eager --trust-remote-code
