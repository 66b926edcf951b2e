"""Which tensorherd this is, and which others it can work with."""

import re

from tensorherd.errors import Incompatible

VERSION = "0.2.0"
PROTOCOL = 1
"""Goes up with any change to protos/ that a host of the release before would misread."""
USER_AGENT = f"tensorherd/{VERSION} tensorherd-protocol/{PROTOCOL}"


def check_protocol(user_agent: str, server: str) -> None:
    """A caller that states no protocol, such as grpcurl, is taken to follow what reflection tells it."""
    stated = re.search(r"tensorherd/([\w.+]{1,40}) tensorherd-protocol/(\d{1,9})", user_agent)
    if stated and (protocol := int(stated[2])) != PROTOCOL:
        raise Incompatible(
            f"{server} runs tensorherd {VERSION} (protocol {PROTOCOL}), and its caller {stated[1]} "
            f"(protocol {protocol}); upgrade {'the caller' if protocol < PROTOCOL else server}"
        )
