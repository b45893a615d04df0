"""The server's limits and intervals. docs/server.md lists them."""

from mlxrt.api.options import MAX_TOP_LOGPROBS

BODY_BYTES = 64 * 2**20
JSON_DEPTH = 128
# The JSON parser holds the interpreter lock, and its time goes by values, not bytes.
JSON_VALUES = 1_000_000
MESSAGES = 10_000
INPUTS = 16_384  # texts to embed, or documents to rerank
TOOLS = 512
SCHEMA_BYTES = 2**20
CHOICES = 32
STOP_STRINGS = 64
TOP_LOGPROBS = MAX_TOP_LOGPROBS
ECHOED_LOGPROBS = 2_000_000  # over all the prompts and choices of a request
COUNTED_CHARACTERS = 16  # for each token of context, on the routes that only count
WAITING = 1024
STORED_BYTES = 128 * 2**20  # of responses, with their input

HEARTBEAT_SECONDS = 5.0
SHUTDOWN_SECONDS = 5.0
CRASH_MEMORY_SECONDS = 300.0
