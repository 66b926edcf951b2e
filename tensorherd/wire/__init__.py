"""How bytes cross the network: certificates, channels, servers, the tensor codec and the link."""
