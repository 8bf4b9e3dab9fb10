"""Describe refusals and failures in the shape that OpenAI's clients understand."""

import traceback
from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

from probestack.api_client import encodable
from probestack.errors import ProbestackError
from probestack.progress import note

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """The reason why a request is not served, with its HTTP status."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(encodable(message))
        self.status, self.code, self.param, self.headers = status, code, param, headers

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """Describe any failure. Only the server's own log gets the details of an unforeseen one."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ProbestackError):
            return cls(500, "model_error", str(error))
        note("".join(traceback.format_exception(error)))
        return cls(500, "internal_error", "The request failed; the server's log has the reason.")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def invalid(param: str | None, message: str) -> ApiError:
    """Make the error for a request that is at fault."""
    return ApiError(400, "invalid_value", message, param)
