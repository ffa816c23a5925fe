version: 1
label: MLU370-X8
api: completion
lang: en
temperature: 0.4
top_p: 0.9
repetition_penalty: 1.1
max_model_len: 4096
sut:
  device: cambricon
  command: >-
    /model --port 8000 --served-model-name llm
    --trust-remote-code --dtype float16 --allow-long-max-model-len
ref:
  device: nvidia
  command: >-
    /model --port 8000 --served-model-name llm
    --dtype float16 --gpu-memory-utilization 0.95 --enforce-eager --trust-remote-code
