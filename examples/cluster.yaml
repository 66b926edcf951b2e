# tensorherd plan HuggingFaceTB/SmolLM2-360M-Instruct --cluster examples/cluster.yaml --goal throughput
network: {latency: 0.3ms, bandwidth: 1 Gbit/s}
hosts:
  - name: desk
    devices:
      - {name: cpu, memory: 32GiB, bandwidth: 45 GB/s, flops: 700 GFLOP/s}
  - name: mini
    count: 2
    devices:
      - {name: cpu, memory: 16GiB, bandwidth: 20 GB/s, flops: 250 GFLOP/s}
  - name: cabin
    network: {latency: 40ms, bandwidth: 20 Mbit/s}
    devices:
      - {name: cpu, memory: 64GiB, bandwidth: 30 GB/s, flops: 400 GFLOP/s}
