version: 1
label: 天垓100
lang: en
max_model_len: 4096
sut:
  device: iluvatar
  command: >-
    /model --port 80 --served-model-name llm
    --gpu-memory-utilization 0.9 --enforce-eager --trust-remote-code
ref:
  device: nvidia
  command: >-
    /model --port 80 --served-model-name llm
    --enforce-eager --trust-remote-code
