"""Where the database is. Its password travels in libpq's own variable, and nowhere else."""

import os
import re
from pathlib import Path

from launcher.config.secrets import without_password
from launcher.errors import InputError, require_extra

VARIABLE = "LAUNCHER_TUNING_DB"
DEFAULT_FILE = "outputs/tuning.db"


def address_of(given: str | None, working_dir: str = ".") -> str:
    """A PostgreSQL URL, or the absolute path of an SQLite file."""
    require_extra("tuning", "tuning", "sqlalchemy", "alembic", "psycopg")
    address = without_password(given or os.environ.get(VARIABLE) or DEFAULT_FILE)
    scheme, is_url, rest = address.partition("://")
    if is_url and re.fullmatch(r"postgres(ql)?(\+\w+)?", scheme):
        return f"postgresql://{rest}"
    is_meant_for_a_server = re.search(r"^postgres[\w+]*:|\b(host|password)=", address)
    if is_meant_for_a_server or (is_url and not (scheme == "sqlite" and rest.startswith("/"))):
        # It is not repeated, since it may hold a password.
        raise InputError("the tuning database: should be a file, or postgresql://USER@HOST/NAME")
    return str(Path(working_dir, Path(rest[1:] if is_url else address).expanduser()).absolute())


def is_a_server(address: str) -> bool:
    return address.startswith("postgresql://")
