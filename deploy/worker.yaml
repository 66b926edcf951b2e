# Every key is optional. docs/reference.md lists them all.
listen: 0.0.0.0:7451
# name: garage
# device: [cuda:0, cpu]
# memory:
#   cuda:0: 22GiB
#   cpu: 48 GB
# share: /mnt/models
label:
  owner: lab
