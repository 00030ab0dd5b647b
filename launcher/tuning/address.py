"""Where the database is. Its password travels in libpq's own variable, and nowhere else."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from launcher.errors import InputError, require_extra

VARIABLE, PASSWORD_VARIABLE = "LAUNCHER_TUNING_DB", "PGPASSWORD"
DEFAULT_FILE = "outputs/tuning.db"
PASSWORD = re.compile(r"(://[^:/@\s]*):(.*)(?=@)|([?&])password=([^&]*)&?")


def without_password(text: str) -> str:
    """A URL's password goes into the environment."""

    def take(found: re.Match[str]) -> str:
        os.environ[PASSWORD_VARIABLE] = unquote(found[2] or found[4] or "")
        return found[1] or found[3]

    return PASSWORD.sub(take, text) if "://" in text else text


def address_of(given: str | None, working_dir: str = ".") -> str:
    """A PostgreSQL URL, or the absolute path of an SQLite file."""
    require_extra("tuning", "tuning", "sqlalchemy", "alembic", "psycopg")
    address = without_password(given or os.environ.get(VARIABLE) or DEFAULT_FILE)
    scheme, is_url, rest = address.partition("://")
    if is_url and re.fullmatch(r"postgres(ql)?(\+\w+)?", scheme):
        return f"postgresql://{rest}"
    if is_url and not (scheme == "sqlite" and rest.startswith("/")):
        raise InputError(f"{address}: should be a file, or postgresql://USER@HOST/NAME")
    return str(Path(working_dir, Path(rest[1:] if is_url else address).expanduser()).absolute())


def is_a_server(address: str) -> bool:
    return address.startswith("postgresql://")
