"""The coordinator's HTTP port: the APIs of OpenAI and Anthropic, metrics, probes and the dashboard."""
