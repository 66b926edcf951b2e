# Every key is optional. docs/reference.md lists them all.
listen: 0.0.0.0:7450
# advertise: herd.example.net
heartbeat_interval: 1s
failure_timeout: 5s
