version: 1
label: 天垓150
api: completion
max_tokens: 1024
temperature: 0.7
top_p: 0.9
repetition_penalty: 1.2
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
