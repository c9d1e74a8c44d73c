"""The stated limits that no flag changes, which docs/serving.md lists."""

# Of the numbers, strings, lists and objects in one JSON body. Python takes dozens of bytes for each.
MAX_JSON_VALUES = 1 << 25
# Of a tensor in a request, and so of the lists inside one another in JSON.
MAX_RANK = 32
MAX_WARMUP_RECORDS = 1000
# gRPC's clients drop trailers of more than 8 KiB, and escaping may triple a message.
MAX_MESSAGE_BYTES = 2000
