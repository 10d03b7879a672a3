"""The bearer token."""

import hmac

from onnx_gpu.serve.refusal import Refusal


def check_token(token: str, authorization: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token.encode()):
        raise Refusal(401, "this server needs its token, in the header `Authorization: Bearer TOKEN`")
