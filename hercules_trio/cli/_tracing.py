"""Exports spans when the standard OpenTelemetry environment variables ask for it.

Every command that runs an agent enters `tracing_from_environment`. The SDK is imported only if an
exporter is chosen. A bad setting or a dead collector causes a warning, and never fails the command.
Exporter and protocol names are case-insensitive.
"""

from __future__ import annotations

import importlib
import io
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import unquote

from .._util.errors import ConfigError, install_advice
from .._util.log import logger
from .._util.secrets import remember
from ..events import Listener
from ._console import say_in_full

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

# How long the exit waits for a collector to take the last spans.
_FLUSH_SECONDS = 1.0
_TRANSPORTS = {"http/protobuf": "http", "grpc": "grpc"}
# Content is exported only for these values, so that a misspelt "off" never exports a prompt.
_CAPTURES_CONTENT = ("true", "1", "yes", "on", "span_only", "span_and_event")


@contextmanager
def tracing_from_environment() -> Iterator[Listener | None]:
    """Yield a tracing listener, or `None` if tracing is off or cannot start. Flush at the end."""
    started = None
    if names := _chosen_exporters():
        try:
            started = _start(names)
        except ImportError:
            logger.warning(
                "no spans are exported without the extra `otel`: %s", install_advice("otel")
            )
        except (ValueError, OSError) as error:
            logger.warning("no spans are exported: %s", error)
    if started is None:
        yield None
        return
    listener, shut_down = started
    # The exporter would log a warning for every retry. Its error for a lost batch is enough.
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)
    try:
        yield listener
    finally:
        flush = threading.Thread(target=shut_down, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)
        if flush.is_alive():
            logger.warning("the OpenTelemetry collector did not take the last spans in time")


def _chosen_exporters() -> list[str]:
    """Return the names of the exporters to use. `none` anywhere in the list disables them all."""
    disabled = _variable("OTEL_SDK_DISABLED").lower()
    given = {name.strip() for name in _variable("OTEL_TRACES_EXPORTER").lower().split(",")} - {""}
    if disabled == "true" or "none" in given:
        return []
    for name in sorted(given - _EXPORTERS.keys()):
        _warn_of_unknown("OTEL_TRACES_EXPORTER", name, "otlp, console or none")
    names = [name for name in _EXPORTERS if name in given]
    # The standard default is otlp, but we use it only if some OTLP variable is set. Otherwise every
    # command would look for a collector that does not exist.
    if not names and any(map(_otlp_setting, ("ENDPOINT", "PROTOCOL", "HEADERS"))):
        names = ["otlp"]
    if names and disabled not in ("", "false"):
        _warn_of_unknown("OTEL_SDK_DISABLED", disabled, "true or false")
    return names


def _start(names: list[str]) -> tuple[Listener, Callable[[], None]] | None:
    """Set up the SDK. Return the listener and a shutdown function, or `None` with no exporter."""
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from ..otel import Tracing

    processors = []
    for name in names:
        try:
            processors.append(BatchSpanProcessor(_EXPORTERS[name]()))
        except (ValueError, OSError) as error:
            logger.warning("no spans are exported to %s: %s", name, error)
    if not processors:
        return None
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "hercules-trio"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for processor in processors:
        provider.add_span_processor(processor)
    trace.set_tracer_provider(provider)
    _join_the_callers_trace()
    capture = _variable("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").lower()
    return Tracing(provider, capture_content=capture in _CAPTURES_CONTENT), provider.shutdown


def _join_the_callers_trace() -> None:
    """Make our spans children of the span that a parent process passed in `TRACEPARENT`."""
    from opentelemetry import context

    try:
        from opentelemetry import propagate
    except ValueError as error:
        # The import fails if the variable names an unknown propagator. It is removed so that the
        # defaults apply, here and in the MCP SDK, which makes the same import.
        logger.warning("OTEL_PROPAGATORS is ignored: %s", error)
        os.environ.pop("OTEL_PROPAGATORS", None)
        from opentelemetry import propagate
    carrier = {name.lower(): _variable(name) for name in ("TRACEPARENT", "TRACESTATE")}
    context.attach(propagate.extract(carrier))


def _console_exporter() -> SpanExporter:
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    return ConsoleSpanExporter(out=_StandardError(), formatter=lambda span: span.to_json(None))


def _otlp_exporter() -> SpanExporter:
    # Header values are usually credentials, so register them for masking.
    for header in _otlp_setting("HEADERS").split(","):
        remember(unquote(header.partition("=")[2]).strip().rpartition(" ")[2])
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    protocol = _otlp_setting("PROTOCOL").lower()
    if protocol and protocol not in _TRANSPORTS:
        _warn_of_unknown("the OTLP protocol setting", protocol, " or ".join(_TRANSPORTS))
    transport = _TRANSPORTS.get(protocol, "http")
    try:
        module = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter"
        )
    except ImportError:
        raise ConfigError(f"install opentelemetry-exporter-otlp-proto-{transport}") from None
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter


# Exporters are shut down in this order, so that a dead collector cannot hold up the console.
_EXPORTERS = {"console": _console_exporter, "otlp": _otlp_exporter}


class _StandardError(io.StringIO):
    """Sends the console exporter's spans to standard error, since standard output has answers."""

    def write(self, text: str) -> int:
        say_in_full(text)
        return len(text)


def _without_the_header(record: logging.LogRecord) -> bool:
    """Reword the SDK's warning about a malformed header, which quotes it and so may show a key."""
    record.msg, record.args = "an OTLP header is ignored, since it is not NAME=VALUE", None
    return True


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_setting(name: str) -> str:
    """Read an OTLP setting. The variable for traces wins over the general variable."""
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _warn_of_unknown(setting: str, value: str, known: str) -> None:
    """OpenTelemetry specifies that an unknown value is reported and then treated as unset."""
    logger.warning("%s takes %s, so %r is ignored", setting, known, value[:80])
