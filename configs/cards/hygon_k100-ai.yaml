version: 1
label: K100AI
api: completion
max_model_len: 4096
sut:
  device: hygon
  command: >-
    /model --port 20644 --served-model-name llm
    --enforce-eager --trust-remote-code
ref:
  device: nvidia
  command: >-
    /model --port 80 --served-model-name llm
    --enforce-eager --trust-remote-code
