"""An answer other than 200, and the check of the bearer token."""

import hmac
import json
import reprlib

from starlette.responses import Response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlist, _brief.maxlevel = 120, 12, 2


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message

    def response(self) -> Response:
        body = json.dumps({"error": self.message})  # in ASCII, so that no text can fail to encode
        return Response(body, self.status, _HEADERS.get(self.status), "application/json")


def malformed(message: str) -> Refusal:
    return Refusal(400, message)


def quoted(value: object) -> str:
    """A client's value for a message: escaped, and cut short."""
    return _brief.repr(value)


def check_token(token: str, authorization: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token.encode()):
        raise Refusal(401, "this server needs its token, in the header `Authorization: Bearer TOKEN`")
