# tensorherd apply -f examples/deployments.yaml
deployments:
  - name: smol
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    goal: throughput
    max_context: 2048
  - name: gpt2
    model: openai-community/gpt2
    quantize: int8
    loading: lazy
    idle_timeout: 10m
