"""From what a handler raises to the status that its caller gets."""

import contextlib
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import DecodeError

from batchwire._core.addresses import SERVER_FAULT_KEY
from batchwire._core.text import printable, shorten
from batchwire_server.errors import (
    BadSample,
    Forbidden,
    NotFound,
    OtherData,
    OverLimit,
    Refused,
    SetupError,
    Unauthenticated,
    Unavailable,
)
from batchwire_server.service.streaming import (
    Context,
)

_DETAILS_BYTES = 1900  # longer status details can turn into a size-limit error
_CODES: dict[type[Exception], grpc.StatusCode] = {
    NotFound: grpc.StatusCode.NOT_FOUND,
    OverLimit: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OtherData: grpc.StatusCode.FAILED_PRECONDITION,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}


@contextlib.asynccontextmanager
async def errors_as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except grpc.aio.InternalError:
        pass  # how a write learns that the trainer has gone
    except (OSError, SetupError, BadSample) as error:  # met in statistics or a preview
        await context.abort(
            grpc.StatusCode.DATA_LOSS, shorten(printable(str(error)), _DETAILS_BYTES)
        )
    except (Refused, DecodeError) as error:
        code = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
        await context.abort(code, shorten(printable(str(error)), _DETAILS_BYTES))
    except Exception:
        # gRPC logs it, and answers with a code that it also gives to some broken connections.
        context.set_trailing_metadata([(SERVER_FAULT_KEY, "1")])
        raise
