version: 1
label: 智铠100
lang: en
temperature: 0.4
top_p: 0.9
repetition_penalty: 1.1
max_model_len: 4096
sut:
  device: iluvatar
  command: >-
    /model --port 20644 --served-model-name llm
    --gpu-memory-utilization 0.9 --enforce-eager --trust-remote-code
ref:
  device: nvidia
  command: >-
    /model --port 80 --served-model-name llm
    --enforce-eager --trust-remote-code
