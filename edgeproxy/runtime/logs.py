"""Log lines, as text or JSON, on standard error."""

import json
import logging
import time


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": self.formatTime(record),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if reason := getattr(record, "reason", None):
            line["reason"] = reason
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        # Messages quote what users wrote, which must not be able to forge a line.
        message = record.message.replace("\n", "\\n").replace("\r", "\\r").replace("\x1b", "\\x1b")
        return f"{self.formatTime(record)} {record.levelname.lower():7} {message}"


def set_up(log_format: str, log_level: str) -> None:
    formatter = _JsonFormatter() if log_format == "json" else _TextFormatter()
    formatter.converter = time.gmtime
    formatter.default_time_format, formatter.default_msec_format = "%Y-%m-%dT%H:%M:%S", "%s.%03dZ"
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("edgeproxy").setLevel(log_level.upper())
