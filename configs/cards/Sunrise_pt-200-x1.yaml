version: 1
label: 曦望 S2
api: completion
lang: zh
max_tokens: 1024
temperature: 0.7
top_p: 0.9
repetition_penalty: 1.2
max_model_len: 4096
sut:
  device: sunrise
  command: >-
    /model --port 8000 --served-model-name llm
    --gpu-memory-utilization 0.9 --enforce-eager --trust-remote-code
ref:
  device: nvidia
  command: >-
    /model --port 8000 --served-model-name llm
    --dtype float16 --gpu-memory-utilization 0.95 --enforce-eager --trust-remote-code
