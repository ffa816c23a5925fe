version: 1
label: MLU370-X4
max_model_len: 4096
sut:
  device: cambricon
  command: >-
    /model --port 8000 --served-model-name llm
    --trust-remote-code --dtype float16
ref:
  device: nvidia
  command: >-
    /model --port 8000 --served-model-name llm
    --dtype float16 --gpu-memory-utilization 0.95 --enforce-eager --trust-remote-code
